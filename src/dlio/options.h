// What the command line adds to a workload.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "overspill/file_system.h"
#include "overspill/io_queue.h"
#include "overspill/size.h"

namespace overspill::dlio {

struct Options {
  std::filesystem::path workload;
  std::vector<std::string> overrides;
  std::optional<uint64_t> ranks;  // by default mpirun's, else one replica's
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

}  // namespace overspill::dlio
