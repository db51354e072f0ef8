// This process's resident memory, as the kernel counts it.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "base/clock.h"

namespace overspill {

struct ResidentMemory {
  uint64_t private_bytes = 0;
  uint64_t file_bytes = 0;
};

uint64_t page_bytes();

// Zeros where /proc is not mounted.
ResidentMemory resident_memory();

// What malloc has handed out and not got back. Zero under another allocator than glibc's.
uint64_t allocated_bytes();

// Threads that start from now on share the heaps that exist, so that what one frees another can
// use without faulting it in again. glibc ignores this once the process has had nine heaps.
void share_heaps();

// Gives back the free end of the calling thread's heap, unless that is the main heap: trimming
// reaches no other. For a thread that is about to wait while others need the memory.
void shrink_thread_heap();

// Decides when malloc gives memory back to the system. Thread-safe.
//
// By itself glibc gives back too much and too little. It shrinks the heap after every backward
// pass, so that each forward pass faults its activations in again. And it seldom reuses the hole
// that an aligned allocation leaves, so dense gradients that are freed at once still grow the heap.
// While a HeapTrimmer lives, memory is given back once the process outgrows its trimmed size.
class HeapTrimmer {
 public:
  HeapTrimmer();
  HeapTrimmer(const HeapTrimmer&) = delete;
  HeapTrimmer& operator=(const HeapTrimmer&) = delete;
  ~HeapTrimmer();

  // Trims now, and forgets the earlier sizes.
  void restart();

  // Says that about `churn_bytes` may have been allocated and freed, and that `passing_bytes` are
  // allocated now but soon will not be. Most calls only count.
  void note(uint64_t churn_bytes, uint64_t passing_bytes, uint64_t slack_bytes);

 private:
  std::atomic<uint64_t> unchecked_bytes_ = 0;
  std::mutex mutex_;
  uint64_t trimmed_bytes_ = 0;
  Clock::time_point trimmed_at_;
};

}  // namespace overspill
