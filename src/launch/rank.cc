#include "launch/rank.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "io/failure.h"
#include "launch/cores.h"
#include "launch/environment.h"
#include "launch/lines.h"
#include "launch/process.h"
#include "overspill/error.h"

namespace overspill::launch {
namespace {

[[noreturn]] void misused() {
  throw ConfigError(fmt::format(
      "Only `overspill launch` of the same version can start {}. Run that, with one version on "
      "every host.",
      kRankCommand));
}

int number(std::string_view text) {
  const std::optional<int> value = whole_number(text);
  if (!value) misused();
  return *value;
}

RankSetup from_arguments(const Words& arguments) {
  RankSetup setup;
  auto word = arguments.begin();
  for (; word != arguments.end() && *word != "exec"; ++word) {
    const size_t equals = word->find('=');
    if (equals == std::string::npos) misused();
    const std::string name = word->substr(0, equals);
    const std::string value = word->substr(equals + 1);
    if (name == "first-rank") {
      setup.first_rank = number(value);
    } else if (name == "cores") {
      setup.cores = value;
    } else if (name == "log") {
      setup.log_prefix = value;
    } else {
      setup.variables[name] = value;
    }
  }
  if (arguments.end() - word < 2) misused();
  setup.command.assign(word + 1, arguments.end());
  return setup;
}

// Appends, so that a restart keeps the error that caused it.
void log_to(const std::filesystem::path& file) {
  std::error_code ignored;  // `open` gives the cause
  std::filesystem::create_directories(file.parent_path(), ignored);
  const int descriptor = open(file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (descriptor < 0) {
    throw Error(fmt::format("Cannot write {}: {}. Give --enable_each_rank_log a writable folder.",
                            file.string(), describe_errno(errno)));
  }
  dup2(descriptor, STDOUT_FILENO);
  dup2(descriptor, STDERR_FILENO);
}

}  // namespace

Words to_arguments(const RankSetup& setup) {
  Words words;
  if (setup.first_rank) words.push_back(fmt::format("first-rank={}", *setup.first_rank));
  if (setup.cores) words.push_back("cores=" + *setup.cores);
  if (!setup.log_prefix.empty()) words.push_back("log=" + setup.log_prefix);
  for (const auto& [name, value] : setup.variables) {
    words.push_back(fmt::format("{}={}", name, value));
  }
  words.emplace_back("exec");
  words.insert(words.end(), setup.command.begin(), setup.command.end());
  return words;
}

void run_rank(const Words& arguments) {
  // If torchrun is killed, nothing is left to end a rank that does not heed SIGTERM.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  RankSetup setup = from_arguments(arguments);
  const Environment given = current_environment();
  const int local_rank = number(value_of(given, "LOCAL_RANK"));
  const int rank =
      setup.first_rank ? *setup.first_rank + local_rank : number(value_of(given, "RANK"));
  setup.variables["RANK"] = setup.variables["ROLE_RANK"] = std::to_string(rank);
  for (const auto& [name, value] : setup.variables) setenv(name.c_str(), value.c_str(), 1);
  if (setup.cores) {
    const int ranks = number(value_of(given, "LOCAL_WORLD_SIZE"));
    bind_to_cores(cores_of_rank(cores_to_share(*setup.cores), local_rank, ranks));
  }
  if (!setup.log_prefix.empty()) log_to(fmt::format("{}_rank{}.log", setup.log_prefix, rank));
  become(setup.command);
}

}  // namespace overspill::launch
