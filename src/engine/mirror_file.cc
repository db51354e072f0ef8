#include "engine/mirror_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/process_memory.h"
#include "base/threads.h"
#include "io/failure.h"
#include "overspill/size.h"

namespace overspill {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kTrimAfterBytes = 16 * kMiB;

[[noreturn]] void fail(const File& file, uint64_t size_bytes, int error) {
  throw_storage_error(fmt::format("map {} of {}", format_size(size_bytes), file.name()), error);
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
  size_bytes = round_up(std::max<uint64_t>(size_bytes, 1), page_bytes());
  const std::scoped_lock lock(mutex_);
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
  void* mapping = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                       file_.buffered_descriptor(), static_cast<off_t>(*offset));
  if (mapping == MAP_FAILED) {
    const int error = errno;
    space_.release(*offset, size_bytes);
    fail(file_, size_bytes, error);
  }
  madvise(mapping, size_bytes, MADV_HUGEPAGE);  // so that a fault reads 2 MiB ahead
  return regions_.emplace(static_cast<std::byte*>(mapping), Region{*offset, size_bytes})
      .first->first;
}

void MirrorFile::unmap(std::byte* mapping) {
  const std::scoped_lock lock(mutex_);
  const Region region = regions_.extract(mapping).mapped();
  munmap(mapping, region.size_bytes);
  space_.release(region.offset_bytes, region.size_bytes);
  // Where holes cannot be punched, the space stays in use until the engine ends.
  fallocate(file_.buffered_descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            static_cast<off_t>(region.offset_bytes), static_cast<off_t>(region.size_bytes));
}

void MirrorFile::copy(Direction direction, std::byte* mapping, uint64_t offset_bytes,
                      std::span<std::byte> data) {
  const std::scoped_lock lock(mutex_);
  const Transfer request{direction, &file_, data.data(), data.size(),
                         regions_.at(mapping).offset_bytes + offset_bytes};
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
    for (const auto& [mapping, region] : regions_) {
      madvise(mapping, region.size_bytes, MADV_DONTNEED);
    }
    baseline = resident_memory().file_bytes;
    last_activity_ = now;
  }
}

}  // namespace overspill
