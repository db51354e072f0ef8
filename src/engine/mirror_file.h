// The sparse scratch file behind an engine's file mappings (Mirror).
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
// schedulers kill by that count. So a thread unmaps touched pages as they pile up; the data stays
// in the file. Thread-safe. Failures throw StorageError.
//
// A process may have only 65,530 mappings, so regions share a few segments of growing size. Where
// the file system has no shared mappings, as FUSE with direct_io, the segments are private: they
// read from the file all the same, and only what is written through an address takes RAM.
class MirrorFile {
 public:
  MirrorFile(const std::filesystem::path& folder, std::unique_ptr<IoQueue> queue);
  MirrorFile(const MirrorFile&) = delete;
  MirrorFile& operator=(const MirrorFile&) = delete;
  ~MirrorFile();

  // Takes the region's disk space too.
  std::byte* map(uint64_t size_bytes);
  void unmap(std::byte* region);

  // Neither touches a shared mapping.
  void write(std::byte* region, uint64_t offset_bytes, std::span<std::byte> data);
  void read(std::byte* region, uint64_t offset_bytes, std::span<std::byte> data);

 private:
  struct Segment {
    uint64_t offset_bytes;  // in the file
    RangeAllocator space;
  };
  struct Region {
    std::byte* segment;
    uint64_t offset_bytes;  // in the file
    uint64_t size_bytes;
  };

  std::byte* place(uint64_t size_bytes);
  std::byte* add_segment(uint64_t size_bytes);
  void take_disk_space(const Region& region) const;
  void release(std::byte* address);
  void* map_range(std::byte* address, uint64_t offset_bytes, uint64_t size_bytes) const;
  void copy(Direction direction, uint64_t offset_bytes, std::span<std::byte> data);
  void trim_while_running();

  File file_;
  std::mutex mutex_;  // guards all below but the thread
  std::unique_ptr<IoQueue> queue_;
  bool shared_ = true;
  RangeAllocator space_;  // of the file
  std::map<std::byte*, Segment> segments_;
  std::map<std::byte*, Region> regions_;
  Clock::time_point last_activity_;
  bool stopping_ = false;
  std::condition_variable wake_;
  std::thread trimmer_;
};

}  // namespace overspill
