#include "cli/external.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

#include "overspill/error.h"

namespace overspill::cli {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> search_folders() {
  std::vector<fs::path> folders;
  std::error_code error;
  const fs::path self = fs::read_symlink("/proc/self/exe", error);
  if (!error) folders.push_back(self.parent_path());

  const char* variable = std::getenv("PATH");
  std::istringstream path(variable != nullptr ? variable : "");
  for (std::string folder; std::getline(path, folder, ':');) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  return folders;
}

}  // namespace

std::optional<fs::path> find_external(std::string_view name) {
  if (name.find('/') != std::string_view::npos) return std::nullopt;
  for (const fs::path& folder : search_folders()) {
    fs::path program = folder / fmt::format("overspill-{}", name);
    std::error_code error;
    if (fs::is_regular_file(program, error) && access(program.c_str(), X_OK) == 0) return program;
  }
  return std::nullopt;
}

void run_external(const fs::path& program, std::span<char*> arguments) {
  std::string name = program.string();
  std::vector<char*> argv{name.data()};
  argv.insert(argv.end(), arguments.begin(), arguments.end());
  argv.push_back(nullptr);
  execv(name.c_str(), argv.data());
  throw Error(fmt::format("Cannot start {}: {}. If its Python has moved, install Overspill again.",
                          name, std::generic_category().message(errno)));
}

void run_python_command(std::string_view name, std::span<char*> arguments) {
  if (const auto program = find_external(name)) run_external(*program, arguments);
  throw Error(
      fmt::format("overspill-{} is neither beside this program nor on PATH. Install Overspill's "
                  "Python package.",
                  name));
}

}  // namespace overspill::cli
