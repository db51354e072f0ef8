// The clock of all timing.
#pragma once

#include <chrono>

namespace overspill {

using Clock = std::chrono::steady_clock;

inline double to_seconds(Clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace overspill
