// Moves chunks between memory and their blocks, with checksums.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "overspill/io_queue.h"
#include "store/drives.h"

namespace overspill {

struct Traffic {
  std::atomic<uint64_t> bytes_read = 0;
  std::atomic<uint64_t> bytes_written = 0;
};

// `data` is aligned to kIoAlignment, and has room for its size rounded up to that.
struct BlockCopy {
  Block* block;  // on a read, null stands for zeros
  std::span<std::byte> data;
};

// For one thread at a time. Failures throw StorageError.
class BlockIo {
 public:
  BlockIo(std::unique_ptr<IoQueue> queue, Traffic& traffic)
      : queue_(std::move(queue)), traffic_(traffic) {}

  void read(std::span<const BlockCopy> copies);
  void write(std::span<const BlockCopy> copies);

 private:
  uint64_t run(Direction direction, std::span<const BlockCopy> copies);

  std::unique_ptr<IoQueue> queue_;
  Traffic& traffic_;
  std::vector<Transfer> transfers_;
};

}  // namespace overspill
