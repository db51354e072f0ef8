// Replays the checkpoint traffic of a DLIO workload.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "dlio/team.h"
#include "overspill/file_system.h"
#include "overspill/io_queue.h"
#include "overspill/size.h"

namespace overspill::dlio {

// What the command line adds to a workload.
struct Options {
  std::filesystem::path workload;  // a file, or a name of presets.h
  std::vector<std::string> overrides;
  std::optional<uint64_t> ranks;  // by default mpirun's, else a preset's, else one replica's
  std::optional<std::filesystem::path> folder;
  std::optional<bool> fsync;
  bool dry_run = false;
  bool keep = false;

  std::optional<uint64_t> threads;  // of a rank; by default fewer, the more ranks a machine has
  uint64_t depth = 1;
  uint64_t block_bytes = 4 * kMiB;
  IoBackend io = IoBackend::kAuto;

  // Notes and progress, a line at a time, in rank 0's process.
  std::function<void(const std::string&)> say = [](const std::string&) {};

  QueueWrapper wrap_queue;  // for tests
  FileSystem* file_system = &real_file_system();
};

// Returns the report of report.h; under mpirun, only rank 0 does. Forks, so no other thread may
// be running. Throws ConfigError before anything is written, and another Error if the run fails.
// Either way the files that it made are gone, unless `keep` is set and all saves ended.
std::optional<Json> run_bench(const Options& options);

}  // namespace overspill::dlio
