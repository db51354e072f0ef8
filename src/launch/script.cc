#include "launch/script.h"

#include <fmt/format.h>

#include <fstream>
#include <string>

#include "config/text.h"
#include "launch/process.h"
#include "overspill/error.h"

namespace overspill::launch {
namespace {

namespace fs = std::filesystem;

// Beside this program first, so that a virtual environment need not be active.
fs::path installed(const std::string& name) {
  if (auto program = find_program(name, this_program().parent_path())) return *program;
  throw Error(fmt::format(
      "{} is neither beside this program nor on PATH. Install Overspill's Python package.", name));
}

// The Python that has PyTorch. Where its path does not suit a "#!" line, as in some virtual
// environments, installers write one for /bin/sh.
fs::path python_of(const fs::path& torchrun) {
  std::string line;
  std::getline(std::ifstream(torchrun), line);
  if (line.starts_with("#!/")) {
    const fs::path named = line.substr(2, line.find(' ') - 2);
    if (named.filename().string().starts_with("python")) return named;
  }
  if (auto python = find_program("python3", fs::canonical(torchrun).parent_path())) return *python;
  throw Error(fmt::format("Cannot tell which Python runs {}. Put it on PATH as python3.",
                          torchrun.string()));
}

// How many words at the start of the script name Overspill's own finetune: 0 if it is the user's.
size_t finetune_words(const Options& options) {
  const Words& script = options.script;
  std::error_code error;
  if (options.module) return 0;
  const bool is_file = fs::is_regular_file(script[0], error);
  if (script[0] == "finetune") return is_file ? 0 : 1;
  if (script.size() < 2 || script[1] != "finetune") return 0;
  const bool ours =
      is_file ? fs::equivalent(script[0], this_program(), error) : script[0] == "overspill";
  return ours ? 2 : 0;
}

void check_script(const Options& options) {
  const std::string& script = options.script[0];
  std::error_code error;
  if (options.no_python && !find_program(script)) {
    throw ConfigError(fmt::format(
        R"("{}" is not a program. With --no_python, name one on PATH or give its path.)",
        valid_utf8(script)));
  }
  if (!options.no_python && !options.module && !fs::exists(script, error)) {
    throw ConfigError(fmt::format(
        R"(There is no script "{}". Check its path, or add --module or --no_python before it.)",
        valid_utf8(script)));
  }
}

}  // namespace

Programs find_programs(const Options& options, bool here) {
  Programs programs{this_program(), installed("torchrun"), {}, {}};
  Words& rank = programs.rank;
  size_t used = finetune_words(options);
  if (used > 0) {
    rank = {installed("overspill-finetune")};
  } else {
    if (here) check_script(options);
    if (!options.no_python) rank = {python_of(programs.torchrun), "-u"};
    if (options.module) rank.emplace_back("-m");
    const std::string& script = options.script[used++];
    rank.push_back(script.starts_with('-') ? "./" + script : script);
    if (!options.no_local_rank) programs.local_rank_at = rank.size();
  }
  rank.insert(rank.end(), options.script.begin() + static_cast<ptrdiff_t>(used),
              options.script.end());
  return programs;
}

}  // namespace overspill::launch
