// How the engine's workers put their reads and writes to a drive. It changes no result.
#pragma once

#include <cstddef>
#include <cstdint>

#include "overspill/size.h"

namespace overspill {

struct IoTuning {
  static constexpr uint64_t kLargestBlockBytes = 512 * kKiB;  // a chunk
  static constexpr size_t kMostDepth = 256;
  static constexpr size_t kMostThreads = 256;
  static constexpr size_t kMostDefaultThreads = 32;  // as many as the staging buffers can serve

  uint64_t block_bytes = kLargestBlockBytes;  // the largest request; a multiple of kIoAlignment
  size_t depth = 8;                           // the most requests that one thread has in flight
  size_t threads = 0;                         // 0 leaves it to the engine

  bool operator==(const IoTuning&) const = default;
};

}  // namespace overspill
