// simulator [--first SEED] [--seeds N] [--trace] [--expect-failure]
//
// Each seed runs in a process of its own, so that a crash names its seed too, and a replay starts
// from the same state.
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <span>
#include <string>

#include "overspill/optimizer.h"
#include "simulator/scenario.h"
#include "simulator/threads.h"
#include "support/temp_folder.h"

namespace overspill::simulator {
namespace {

constexpr unsigned kLongestSeconds = 120;
constexpr uint64_t kSeedsForEveryEvent = 500;

struct Options {
  uint64_t first = 0;
  uint64_t seeds = 1;
  bool trace = false;
  bool expect_failure = false;
};

Options parse(std::span<char*> arguments) {
  Options options;
  for (size_t i = 1; i < arguments.size(); ++i) {
    const std::string flag = arguments[i];
    if (flag == "--trace" || flag == "--expect-failure") {
      (flag == "--trace" ? options.trace : options.expect_failure) = true;
    } else if ((flag == "--first" || flag == "--seeds") && i + 1 < arguments.size()) {
      (flag == "--first" ? options.first : options.seeds) = std::stoull(arguments[++i]);
    } else {
      throw std::invalid_argument("usage: simulator [--first SEED] [--seeds N] [--trace]");
    }
  }
  return options;
}

bool passes(uint64_t seed, const TempFolder& scratch, Tally& tally, bool trace) {
  std::fflush(nullptr);
  tally.digest = 0;
  const pid_t child = fork();
  if (child == 0) {
    alarm(kLongestSeconds);
    try {
      schedule_threads(~seed);
      run_scenario(seed, scratch.path(), tally, trace);
    } catch (const std::exception& error) {
      fail(fmt::format("an error that nothing explains: {}", error.what()));
    }
    std::exit(0);  // NOLINT(concurrency-mt-unsafe): its threads have ended
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) < 0) throw std::runtime_error("cannot start a seed");
  if (WIFSIGNALED(status)) fmt::print("It ended by signal {}.\n", WTERMSIG(status));
  return status == 0;
}

bool saw_everything(const Tally& tally, const Options& options) {
  bool all = true;
  for (size_t i = 0; i < kEventNames.size(); ++i) {
    fmt::print("{:>12} {}\n", tally.counts.at(i).load(), kEventNames.at(i));
    all = all && tally.counts.at(i) > 0;
  }
  return all || options.seeds < kSeedsForEveryEvent;
}

int run(const Options& options, const char* program) {
  const TempFolder scratch(access("/dev/shm", W_OK) == 0 ? "/dev/shm"
                                                         : std::filesystem::temp_directory_path());
  rlimit files{};  // each simulated file holds a descriptor
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  simd_target();  // is slow to find, so it is found once
  Tally& tally =
      *new (mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))
          Tally;

  for (uint64_t seed = options.first; seed - options.first < options.seeds; ++seed) {
    if (passes(seed, scratch, tally, options.trace)) continue;
    fmt::print("Seed {0} fails. Replay it with: {1} --first {0} --trace\n", seed, program);
    if (!options.expect_failure) return 1;
    const uint64_t digest = tally.digest;
    const bool replays = !passes(seed, scratch, tally, false) && tally.digest == digest;
    fmt::print("{}\n", replays ? "As expected, and it replays exactly." : "It does not replay.");
    return replays ? 0 : 1;
  }
  if (options.expect_failure) {
    fmt::print("{} was not caught in {} seeds.\n", program, options.seeds);
    return 1;
  }
  const bool thorough = saw_everything(tally, options);
  fmt::print("{} seeds pass{}.\n", options.seeds, thorough ? "" : ", but something never happened");
  return thorough ? 0 : 1;
}

}  // namespace

void fail(std::string_view what) {
  fmt::print("FAILED: {}\n", what);
  std::fflush(nullptr);
  _exit(1);
}

}  // namespace overspill::simulator

int main(int argc, char** argv) {
  namespace simulator = overspill::simulator;
  try {
    return simulator::run(simulator::parse({argv, static_cast<size_t>(argc)}), argv[0]);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 2;
  }
}
