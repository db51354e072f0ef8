// The sparse scratch file behind an engine's mirrors.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "base/clock.h"
#include "overspill/file.h"
#include "overspill/io_queue.h"
#include "store/range_allocator.h"

namespace overspill {

// Pages that a reader has touched count as the process's own until they are unmapped, and job
// schedulers kill on that count. So a thread unmaps them as they pile up; the data stays in the
// file. Thread-safe. Failures throw StorageError.
class MirrorFile {
 public:
  MirrorFile(const std::filesystem::path& folder, std::unique_ptr<IoQueue> queue);
  MirrorFile(const MirrorFile&) = delete;
  MirrorFile& operator=(const MirrorFile&) = delete;
  ~MirrorFile();

  std::byte* map(uint64_t size_bytes);
  void unmap(std::byte* mapping);

  // Copies between `data` and the file, `offset_bytes` into the mapping, without touching it.
  void copy(Direction direction, std::byte* mapping, uint64_t offset_bytes,
            std::span<std::byte> data);

 private:
  struct Region {
    uint64_t offset_bytes;
    uint64_t size_bytes;
  };

  void trim_while_running();

  File file_;
  std::unique_ptr<IoQueue> queue_;
  std::mutex mutex_;
  RangeAllocator space_;
  std::map<std::byte*, Region> regions_;
  Clock::time_point last_activity_;
  bool stopping_ = false;
  std::condition_variable wake_;
  std::thread trimmer_;
};

}  // namespace overspill
