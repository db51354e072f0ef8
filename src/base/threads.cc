#include "base/threads.h"

#include <pthread.h>

#include <future>
#include <string>
#include <system_error>
#include <vector>

#include "overspill/error.h"

namespace overspill {

BlockedSignals::BlockedSignals() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous_);
}

BlockedSignals::~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

void run_together(size_t count, const std::function<void(size_t)>& action) {
  std::vector<std::future<void>> results;  // their destructors wait
  results.reserve(count);
  try {
    const BlockedSignals blocked;
    for (size_t i = 0; i < count; ++i) results.push_back(std::async(std::launch::async, action, i));
  } catch (const std::system_error& error) {
    throw Error(std::string("Cannot start a thread: ") + error.what() +
                ". Raise the limit on processes (ulimit -u).");
  }
  for (std::future<void>& result : results) result.get();
}

}  // namespace overspill
