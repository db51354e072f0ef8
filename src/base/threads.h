// Starting threads, and waiting for them so that Ctrl-C is still heard.
#pragma once

#include <pthread.h>

#include <chrono>
#include <csignal>
#include <cstddef>
#include <functional>
#include <system_error>
#include <thread>
#include <utility>

#include "base/thread_start.h"
#include "overspill/error.h"

namespace overspill {

// How often a thread that waits runs its caller's `check_interrupt`.
inline constexpr std::chrono::milliseconds kInterruptInterval(100);

// Threads that start while this lives take no signals: those belong to the program's own threads.
// And with SIGXFSZ blocked, a write past the file-size limit fails instead of ending the process.
class BlockedSignals {
 public:
  BlockedSignals();
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals();

 private:
  sigset_t previous_{};
};

class ThreadRefused : public Error {
 public:
  explicit ThreadRefused(std::error_code error);

  std::error_code cause;
};

// The thread takes no signals. `name` is a literal of up to 15 characters, which `top -H` shows.
// Throws ThreadRefused.
template <typename Action>
std::thread start_thread(const char* name, Action action) {
  const BlockedSignals blocked;
  try {
    const AllOpenMpPlaces places;
    const ThreadDataGuard guard;
    std::thread thread([name, guard, action = std::move(action)] {
      guard.take_data();
      pthread_setname_np(pthread_self(), name);
      action();
    });
    guard.wait_for_data();
    return thread;
  } catch (const std::system_error& error) {
    throw ThreadRefused(error.code());
  }
}

// The number of CPUs that this process may run on, or its CPU quota if that is less.
size_t usable_cores();

// Runs action(0) to action(count - 1), each on a thread of its own. Returns, or throws the first
// exception, once all have ended. Meanwhile this thread runs `check_interrupt` ten times a second.
// After an exception from either, it calls `stop` once, to make the rest end soon.
void run_together(size_t count, const std::function<void(size_t)>& action,
                  const std::function<void()>& stop = {},
                  const std::function<void()>& check_interrupt = {});

// For short work between two of PyTorch's operators: runs action(0) to action(count - 1) on this
// thread's OpenMP team, which would otherwise spin. Without OpenMP in the process, this thread runs
// them all. The action must not throw.
void run_on_openmp_team(size_t count, const std::function<void(size_t)>& action);

}  // namespace overspill
