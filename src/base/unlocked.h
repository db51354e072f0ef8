#pragma once

#include <mutex>

namespace overspill {

// Runs `action` with the lock released, and takes it again even if the action throws.
template <typename Action>
void unlocked(std::unique_lock<std::mutex>& lock, const Action& action) {
  lock.unlock();
  try {
    action();
  } catch (...) {
    lock.lock();
    throw;
  }
  lock.lock();
}

}  // namespace overspill
