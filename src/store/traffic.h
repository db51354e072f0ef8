// What the drives have been asked to do. Thread-safe.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "store/timeline.h"

namespace overspill {

// Adds up the time during which at least one Interval is alive.
class BusyClock {
 public:
  class Interval {
   public:
    explicit Interval(BusyClock& clock) : clock_(clock) {
      const std::scoped_lock lock(clock_.mutex_);
      if (clock_.alive_++ == 0) clock_.since_ = Clock::now();
    }
    Interval(const Interval&) = delete;
    Interval& operator=(const Interval&) = delete;
    ~Interval() {
      const std::scoped_lock lock(clock_.mutex_);
      if (--clock_.alive_ == 0) clock_.total_ += Clock::now() - clock_.since_;
    }

   private:
    BusyClock& clock_;
  };

  [[nodiscard]] Clock::duration total() const {
    const std::scoped_lock lock(mutex_);
    return alive_ == 0 ? total_ : total_ + (Clock::now() - since_);
  }

 private:
  mutable std::mutex mutex_;
  size_t alive_ = 0;
  Clock::time_point since_;
  Clock::duration total_{};
};

struct Traffic {
  std::atomic<uint64_t> bytes_read = 0;
  std::atomic<uint64_t> bytes_written = 0;
  BusyClock busy;
  Timeline timeline;
};

}  // namespace overspill
