#include "base/process_memory.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <limits>

namespace overspill {
namespace {

constexpr std::chrono::minutes kSpikeLifetime(2);  // how long a spike counts as the usual size
constexpr uint64_t kMostUncheckedBytes = 256 << 20;
constexpr int kMmapBytes = 32 << 20;
constexpr int kNever = std::numeric_limits<int>::max();
std::atomic<int> live_trimmers = 0;

void trim() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

// NOLINTBEGIN(concurrency-mt-unsafe): mallopt takes malloc's lock, and nothing here sets variables
bool is_tuned_by_user() {
  return std::ranges::any_of(
      std::array{"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"},
      [](const char* name) { return std::getenv(name) != nullptr; });
}

// Returns false, and does nothing, if the user has tuned malloc.
bool set_trim_threshold([[maybe_unused]] int bytes) {
#ifdef __GLIBC__
  if (is_tuned_by_user()) return false;
  // Setting either threshold stops glibc from adapting both, so use the highest that glibc picks.
  mallopt(M_MMAP_THRESHOLD, kMmapBytes);
  mallopt(M_TRIM_THRESHOLD, bytes);
#endif
  return true;
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace

uint64_t page_bytes() { return static_cast<uint64_t>(sysconf(_SC_PAGESIZE)); }

ResidentMemory resident_memory() {
  uint64_t mapped_pages = 0;
  uint64_t resident_pages = 0;
  uint64_t file_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages >> file_pages;
  return {(resident_pages - file_pages) * page_bytes(), file_pages * page_bytes()};
}

uint64_t allocated_bytes() {
#if defined(__GLIBC__) && __GLIBC_MINOR__ >= 33
  const struct mallinfo2 info = mallinfo2();
  return info.uordblks + info.hblkhd;
#else
  return 0;
#endif
}

void share_heaps() {
#ifdef __GLIBC__
  // NOLINTNEXTLINE(concurrency-mt-unsafe): see above
  if (!is_tuned_by_user() && std::getenv("MALLOC_ARENA_MAX") == nullptr) mallopt(M_ARENA_MAX, 1);
#endif
}

// glibc shrinks a heap when a large block is freed there, if the threshold allows it.
void shrink_thread_heap() {
  constexpr size_t kLargeBytes = 64 << 10;
  void* volatile block = ::operator new(kLargeBytes);
  const bool is_main_heap = std::less<void*>()(block, sbrk(0));
  const bool shrinks = !is_main_heap && live_trimmers > 0 && set_trim_threshold(0);
  ::operator delete(block);
  if (shrinks) set_trim_threshold(kNever);
}

HeapTrimmer::HeapTrimmer() {
  if (live_trimmers++ == 0) set_trim_threshold(kNever);
}

HeapTrimmer::~HeapTrimmer() {
  if (--live_trimmers == 0) set_trim_threshold(2 * kMmapBytes);
  trim();
}

void HeapTrimmer::restart() {
  const std::scoped_lock lock(mutex_);
  trimmed_bytes_ = 0;
  trim();
}

void HeapTrimmer::note(uint64_t churn_bytes, uint64_t passing_bytes, uint64_t slack_bytes) {
  unchecked_bytes_ += churn_bytes;
  if (unchecked_bytes_ < std::min(slack_bytes / 2, kMostUncheckedBytes)) return;
  unchecked_bytes_ = 0;
  const auto lasting_bytes = [passing_bytes] {
    return std::max(resident_memory().private_bytes, passing_bytes) - passing_bytes;
  };
  const std::scoped_lock lock(mutex_);
  // A step that needs no more than the last one is left alone, but a spike is forgotten in time.
  const auto now = Clock::now();
  if (now - trimmed_at_ > kSpikeLifetime) trimmed_bytes_ = 0;
  if (lasting_bytes() <= trimmed_bytes_ + slack_bytes) return;
  trimmed_at_ = now;
  trim();
  trimmed_bytes_ = std::max(trimmed_bytes_, lasting_bytes());
}

}  // namespace overspill
