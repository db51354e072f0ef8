#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <thread>

#include "base/clock.h"

namespace overspill {

// Serves its callers one after the other, at a fixed rate. Thread-safe.
class Throttle {
 public:
  explicit Throttle(double bytes_per_second) : bytes_per_second_(bytes_per_second) {}

  // Sleeps until the bytes have been served. A rate of zero serves them at once.
  void serve(uint64_t size_bytes) {
    if (bytes_per_second_ <= 0) return;
    const std::chrono::duration<double> time(static_cast<double>(size_bytes) / bytes_per_second_);
    std::unique_lock lock(mutex_);
    const Clock::time_point end = free_at_ =
        std::max(free_at_, Clock::now()) + std::chrono::duration_cast<Clock::duration>(time);
    lock.unlock();
    std::this_thread::sleep_until(end);
  }

 private:
  const double bytes_per_second_;
  std::mutex mutex_;
  Clock::time_point free_at_;
};

}  // namespace overspill
