// What the drives have been asked to do. Thread-safe.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "base/defer.h"
#include "base/throttle.h"
#include "store/timeline.h"

namespace overspill {

// Adds up the time during which at least one result of interval() is alive.
class BusyClock {
 public:
  [[nodiscard]] auto interval() {
    const std::scoped_lock lock(mutex_);
    if (alive_++ == 0) since_ = Clock::now();
    return Defer([this] {
      const std::scoped_lock relocked(mutex_);
      if (--alive_ == 0) total_ += Clock::now() - since_;
    });
  }

  [[nodiscard]] Clock::duration total() const {
    const std::scoped_lock lock(mutex_);
    return alive_ == 0 ? total_ : total_ + (Clock::now() - since_);
  }

 private:
  mutable std::mutex mutex_;  // guards all below
  size_t alive_ = 0;
  Clock::time_point since_;
  Clock::duration total_{};
};

struct Traffic {
  explicit Traffic(double simulated_bytes_per_second = 0) : throttle(simulated_bytes_per_second) {}

  Throttle throttle;
  std::atomic<uint64_t> bytes_read = 0;
  std::atomic<uint64_t> bytes_written = 0;
  BusyClock busy;
  Timeline timeline;
};

}  // namespace overspill
