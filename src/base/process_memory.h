// This process's resident memory, as the kernel counts it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>

namespace overspill {

struct ResidentMemory {
  uint64_t private_bytes = 0;
  uint64_t file_bytes = 0;
};

uint64_t page_bytes();

// Zeros where /proc is not mounted.
ResidentMemory resident_memory();

// glibc seldom reuses the hole that an aligned allocation leaves, so a backward pass that frees
// each dense gradient at once still grows the heap by most of them. This gives such holes back
// to the system whenever the process has outgrown its last trimmed size. Thread-safe.
class HeapTrimmer {
 public:
  // Says that about `churn_bytes` may have been allocated and freed, and that `passing_bytes` are
  // allocated now but soon will not be. Most calls only count.
  void note(uint64_t churn_bytes, uint64_t passing_bytes, uint64_t slack_bytes);

 private:
  std::atomic<uint64_t> unchecked_bytes_ = 0;
  std::mutex mutex_;
  uint64_t trimmed_bytes_ = 0;
  std::chrono::steady_clock::time_point trimmed_at_;
};

}  // namespace overspill
