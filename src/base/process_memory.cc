#include "base/process_memory.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace overspill {

uint64_t page_bytes() { return static_cast<uint64_t>(sysconf(_SC_PAGESIZE)); }

ResidentMemory resident_memory() {
  uint64_t mapped_pages = 0;
  uint64_t resident_pages = 0;
  uint64_t file_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages >> file_pages;
  return {(resident_pages - file_pages) * page_bytes(), file_pages * page_bytes()};
}

void HeapTrimmer::note(uint64_t churn_bytes, uint64_t passing_bytes, uint64_t slack_bytes) {
  unchecked_bytes_ += churn_bytes;
  if (unchecked_bytes_ < slack_bytes / 2) return;
  unchecked_bytes_ = 0;
  const auto lasting_bytes = [passing_bytes] {
    return std::max(resident_memory().private_bytes, passing_bytes) - passing_bytes;
  };
  const std::scoped_lock lock(mutex_);
  // A step that needs no more than the last one is left alone, but a spike is forgotten in time.
  const auto now = std::chrono::steady_clock::now();
  if (now - trimmed_at_ > std::chrono::seconds(30)) trimmed_bytes_ = 0;
  if (lasting_bytes() <= trimmed_bytes_ + slack_bytes) return;
  trimmed_at_ = now;
#ifdef __GLIBC__
  malloc_trim(0);
#endif
  trimmed_bytes_ = std::max(trimmed_bytes_, lasting_bytes());
}

}  // namespace overspill
