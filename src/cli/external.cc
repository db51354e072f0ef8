#include "cli/external.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <vector>

#include "launch/process.h"
#include "overspill/error.h"

namespace overspill::cli {

namespace fs = std::filesystem;

std::optional<fs::path> find_external(std::string_view name) {
  if (name.find('/') != std::string_view::npos) return std::nullopt;
  std::error_code error;
  const fs::path self = fs::read_symlink("/proc/self/exe", error);
  return launch::find_program(fmt::format("overspill-{}", name), self.parent_path());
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
