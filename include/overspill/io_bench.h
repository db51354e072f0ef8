// Times the drives, through the store that training uses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "overspill/drive_stats.h"
#include "overspill/io_queue.h"
#include "overspill/size.h"

namespace overspill {

struct IoBenchOptions {
  std::vector<std::filesystem::path> paths;  // folders that exist
  uint64_t size_bytes = kGiB;                // in all; rounded up to kIoAlignment
  uint64_t block_bytes = 4 * kMiB;           // of one request
  size_t threads = 8;
  size_t depth = 4;  // the requests that each thread has in flight
  IoBackend io = IoBackend::kAuto;
  QueueWrapper wrap_queue;  // for tests
};

struct IoBenchResult {
  uint64_t size_bytes = 0;
  double write_bytes_per_second = 0;  // into new files, until they are flushed
  double read_bytes_per_second = 0;
  double mixed_bytes_per_second = 0;  // read plus written, as each block is read and overwritten
  IoBackend io_backend = IoBackend::kAuto;
  bool direct_io = false;
  std::vector<DriveStats> drives;
  std::vector<std::string> notes;  // for the user: why the figures may mislead
};

// The data is random, and all that is read is verified. No file is left behind.
// Throws ConfigError for options that cannot work, and StorageError for a drive that fails.
IoBenchResult run_io_bench(const IoBenchOptions& options);

}  // namespace overspill
