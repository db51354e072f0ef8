// Disk space: one nameless scratch file for each folder, handed out in blocks.
#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>
#include <span>

#include "overspill/file.h"
#include "store/range_allocator.h"

namespace overspill {

// Where one chunk lies on disk. The checksum stays in RAM, so that a write that was lost or went
// astray is caught as surely as a flipped bit. A block with more than one owner belongs to a
// pinned version and is never overwritten.
struct Block {
  const File* file;
  uint64_t offset_bytes;
  uint64_t checksum = 0;
};

// Thread-safe. Must outlive its blocks. Failures throw StorageError.
class Drives {
 public:
  explicit Drives(std::span<const std::filesystem::path> folders);

  // Grows the files to this much in all, or throws without growing any.
  void reserve(uint64_t total_bytes);

  // `size_bytes` is a multiple of kIoAlignment. The space is free again when the block dies.
  std::shared_ptr<Block> allocate(uint64_t size_bytes);

  [[nodiscard]] bool direct() const;
  [[nodiscard]] uint64_t capacity_bytes() const;

 private:
  struct Drive {
    explicit Drive(const std::filesystem::path& folder) : file(File::scratch(folder)) {}
    void grow(uint64_t extra_bytes);

    File file;
    RangeAllocator space;
  };

  std::shared_ptr<Block> make_block(Drive& drive, uint64_t offset_bytes, uint64_t size_bytes);

  mutable std::mutex mutex_;
  std::deque<Drive> drives_;
};

}  // namespace overspill
