#pragma once

#include <csignal>
#include <cstddef>
#include <functional>

namespace overspill {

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

// Those that this process may run on.
size_t usable_cores();

// Runs action(0) to action(count - 1), each on a thread of its own. Returns, or throws the first
// exception, once all have ended. Meanwhile this thread runs `check_interrupt` ten times a second.
// After an exception from either, it calls `stop` once, to make the rest end soon.
void run_together(size_t count, const std::function<void(size_t)>& action,
                  const std::function<void()>& stop = {},
                  const std::function<void()>& check_interrupt = {});

}  // namespace overspill
