#include "engine/mirror_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/process_memory.h"
#include "base/threads.h"
#include "io/descriptor.h"
#include "io/failure.h"
#include "overspill/size.h"

namespace overspill {
namespace {

using namespace std::chrono_literals;

constexpr int kPageOut = 21;  // MADV_PAGEOUT, which glibc 2.28's headers lack
constexpr uint64_t kTrimAfterBytes = 16 * kMiB;
constexpr uint64_t kLeastSegmentBytes = 2 * kMiB;

[[noreturn]] void fail(const File& file, uint64_t size_bytes, int error) {
  throw_storage_error(fmt::format("map {} of {}", format_size(size_bytes), file.name()), error);
}

bool refuses_mapping(int error) {
  return error == ENODEV || error == EINVAL || error == ENOSYS || error == EOPNOTSUPP;
}

}  // namespace

MirrorFile::MirrorFile(const std::filesystem::path& folder, std::unique_ptr<IoQueue> queue)
    : file_(File::scratch(folder)),
      queue_(std::move(queue)),
      trimmer_(start_thread("overspill-trim", [this] { trim_while_running(); })) {}

MirrorFile::~MirrorFile() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  trimmer_.join();
}

std::byte* MirrorFile::map(uint64_t size_bytes) {
  const std::scoped_lock lock(mutex_);
  std::byte* address = place(round_up(std::max<uint64_t>(size_bytes, 1), page_bytes()));
  try {
    take_disk_space(regions_.at(address));
  } catch (const StorageError&) {
    release(address);
    throw;
  }
  return address;
}

void MirrorFile::unmap(std::byte* region) {
  const std::scoped_lock lock(mutex_);
  release(region);
}

void MirrorFile::write(std::byte* region, uint64_t offset_bytes, std::span<std::byte> data) {
  const std::scoped_lock lock(mutex_);
  const Region& place = regions_.at(region);
  copy(Direction::kWrite, place.offset_bytes + offset_bytes, data);
  // A new mapping has none of the old one's private pages, and makes FUSE drop its cached ones.
  if (!shared_ && map_range(region, place.offset_bytes, place.size_bytes) == MAP_FAILED) {
    fail(file_, place.size_bytes, errno);
  }
}

void MirrorFile::read(std::byte* region, uint64_t offset_bytes, std::span<std::byte> data) {
  const std::scoped_lock lock(mutex_);
  if (shared_) return copy(Direction::kRead, regions_.at(region).offset_bytes + offset_bytes, data);
  std::memcpy(data.data(), region + offset_bytes, data.size());
  last_activity_ = Clock::now();
  wake_.notify_one();
}

std::byte* MirrorFile::place(uint64_t size_bytes) {
  const auto roomy = std::ranges::find_if(segments_, [&](const auto& each) {
    return each.second.space.largest_gap_bytes() >= size_bytes;
  });
  std::byte* base = roomy == segments_.end() ? nullptr : roomy->first;
  if (base == nullptr) {
    const uint64_t usual_bytes =
        round_up(std::max(kLeastSegmentBytes, space_.used_bytes() / 4), page_bytes());
    try {
      base = add_segment(std::max(size_bytes, usual_bytes));
    } catch (const StorageError&) {
      base = add_segment(size_bytes);  // a smaller segment may fit under a limit
    }
  }
  Segment& segment = segments_.at(base);
  const uint64_t at = segment.space.allocate(size_bytes).value_or(0);
  regions_.emplace(base + at, Region{base, segment.offset_bytes + at, size_bytes});
  return base + at;
}

std::byte* MirrorFile::add_segment(uint64_t size_bytes) {
  auto offset = space_.allocate(size_bytes);
  while (!offset) {
    const uint64_t capacity = space_.capacity_bytes() + size_bytes;
    if (!within_file_size_limit(capacity)) fail(file_, size_bytes, EFBIG);
    if (ftruncate(file_.buffered_descriptor(), static_cast<off_t>(capacity)) != 0) {
      fail(file_, size_bytes, errno);
    }
    space_.resize(capacity);
    offset = space_.allocate(size_bytes);
  }
  void* mapping = map_range(nullptr, *offset, size_bytes);
  if (mapping == MAP_FAILED && refuses_mapping(errno) && segments_.empty()) {
    shared_ = false;
    mapping = map_range(nullptr, *offset, size_bytes);
  }
  if (mapping == MAP_FAILED) {
    const int error = errno;
    space_.release(*offset, size_bytes);
    if (!refuses_mapping(error)) fail(file_, size_bytes, error);
    throw StorageError(fmt::format(
        "Cannot map {}: its file system has no memory mappings, which torch.save and "
        "save_pretrained need. Name another folder first in `paths`, or use save_checkpoint.",
        file_.name()));
  }
  auto* address = static_cast<std::byte*>(mapping);
  segments_.emplace(address, Segment{*offset, {}}).first->second.space.resize(size_bytes);
  return address;
}

// Allocating with too little space free would fill the drive, and fail other programs' writes.
void MirrorFile::take_disk_space(const Region& region) const {
  const uint64_t free_bytes = file_.free_bytes();
  if (region.size_bytes <= free_bytes) {
    const auto reserve = [&] {
      return fallocate(file_.buffered_descriptor(), 0, static_cast<off_t>(region.offset_bytes),
                       static_cast<off_t>(region.size_bytes));
    };
    // Any other error either concerns only fallocate, or will be reported by the write.
    if (uninterrupted(reserve) == 0 || (errno != ENOSPC && errno != EDQUOT)) return;
  }
  throw NoSpace(fmt::format(
      "Not enough disk space for {}: torch.save and save_pretrained pass through a copy there, "
      "which needs {} more, and {} are free. Free some space, or use save_checkpoint, which needs "
      "no such copy.",
      file_.name(), format_size(region.size_bytes), format_size(free_bytes)));
}

void MirrorFile::release(std::byte* address) {
  const Region region = regions_.extract(address).mapped();
  Segment& segment = segments_.at(region.segment);
  segment.space.release(region.offset_bytes - segment.offset_bytes, region.size_bytes);
  if (segment.space.used_bytes() == 0) {
    munmap(region.segment, segment.space.capacity_bytes());
    space_.release(segment.offset_bytes, segment.space.capacity_bytes());
    segments_.erase(region.segment);
  } else {
    madvise(address, region.size_bytes, MADV_DONTNEED);
  }
  // Where holes cannot be punched, the space stays in use until the engine ends.
  fallocate(file_.buffered_descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            static_cast<off_t>(region.offset_bytes), static_cast<off_t>(region.size_bytes));
}

// Maps at `address`, or anywhere if `address` is null.
void* MirrorFile::map_range(std::byte* address, uint64_t offset_bytes, uint64_t size_bytes) const {
  const int flags =
      (shared_ ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE) | (address != nullptr ? MAP_FIXED : 0);
  void* mapping = mmap(address, size_bytes, PROT_READ | PROT_WRITE, flags,
                       file_.buffered_descriptor(), static_cast<off_t>(offset_bytes));
  // Makes a page fault read 2 MiB ahead.
  if (mapping != MAP_FAILED && shared_) madvise(mapping, size_bytes, MADV_HUGEPAGE);
  return mapping;
}

void MirrorFile::copy(Direction direction, uint64_t offset_bytes, std::span<std::byte> data) {
  const Transfer request{direction, &file_, data.data(), data.size(), offset_bytes};
  transfer(*queue_, {&request, 1});
  last_activity_ = Clock::now();
  wake_.notify_one();
}

void MirrorFile::trim_while_running() {
  uint64_t baseline = resident_memory().file_bytes;
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto now = Clock::now();
    wake_.wait_for(lock, now - last_activity_ < 10s ? 5ms : 1000ms);
    const uint64_t mapped = resident_memory().file_bytes;
    baseline = std::min(baseline, mapped);
    if (mapped - baseline < kTrimAfterBytes) continue;
    for (const auto& [address, segment] : segments_) {
      // MADV_DONTNEED would drop what has been written to a private mapping.
      madvise(address, segment.space.capacity_bytes(), shared_ ? MADV_DONTNEED : kPageOut);
    }
    baseline = resident_memory().file_bytes;
    last_activity_ = now;
  }
}

}  // namespace overspill
