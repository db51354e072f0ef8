#include "base/process_memory.h"

#include <dlfcn.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <limits>
#include <memory>
#include <new>
#include <string>
#include <string_view>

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

#ifdef __GLIBC__
// `struct mallinfo2`, which headers before glibc 2.33 lack.
struct WideMallinfo {
  size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
};

// mallinfo has only the low 32 bits of the count. malloc_info has all 64, but may leave out the
// free end of each heap, so it supplies only the high ones.
uint64_t allocated_bytes_before_mallinfo2() {
  char* text = nullptr;
  size_t length = 0;
  FILE* stream = open_memstream(&text, &length);
  if (stream == nullptr) throw std::bad_alloc();
  malloc_info(0, stream);
  const bool failed = fclose(stream) != 0;
  const std::unique_ptr<char, void (*)(void*)> owner(text, std::free);
  if (failed) throw std::bad_alloc();
  const auto total = [report = std::string_view(text, length)](std::string_view tag) {
    constexpr std::string_view kSize = "size=\"";
    const size_t start = report.find(kSize, report.rfind(tag)) + kSize.size();
    return std::stoull(std::string(report.substr(start)));
  };
  const uint64_t rough_bytes =
      total("\"current\"") + total("\"mmap\"") - total("\"fast\"") - total("\"rest\"");
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  const struct mallinfo info = mallinfo();  // NOLINT(concurrency-mt-unsafe): it takes the locks
#pragma GCC diagnostic pop
  const auto low_bits = static_cast<uint32_t>(info.uordblks) + static_cast<uint32_t>(info.hblkhd);
  return rough_bytes + static_cast<int32_t>(low_bits - static_cast<uint32_t>(rough_bytes));
}
#endif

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
#ifdef __GLIBC__
  // Looked up now, because a wheel that is built for an older glibc mostly runs on a newer one.
  static const auto kMallinfo2 =
      reinterpret_cast<WideMallinfo (*)()>(dlsym(RTLD_DEFAULT, "mallinfo2"));
  if (kMallinfo2 == nullptr) return allocated_bytes_before_mallinfo2();
  const WideMallinfo info = kMallinfo2();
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
