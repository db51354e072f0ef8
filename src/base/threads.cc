#include "base/threads.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "base/cpus.h"
#include "base/unlocked.h"

namespace overspill {

BlockedSignals::BlockedSignals() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous_);
}

BlockedSignals::~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

ThreadRefused::ThreadRefused(std::error_code error)
    : Error("Cannot start a thread: " + error.message() +
            (error == std::errc::not_enough_memory
                 ? ". Raise the limit on address space (ulimit -v)."
                 : ". Raise the limit on processes (ulimit -u).")),
      cause(error) {}

size_t usable_cores() {
  const AllOpenMpPlaces places;
  return std::clamp<size_t>(allowed_cpus().size(), 1, cpu_quota().value_or(kMostCpus));
}

void run_together(size_t count, const std::function<void(size_t)>& action,
                  const std::function<void()>& stop, const std::function<void()>& check_interrupt) {
  std::mutex mutex;  // guards `ended` and `failure`
  std::condition_variable changed;
  size_t ended = 0;
  std::exception_ptr failure;
  const auto attempt = [&](const auto& work) {
    try {
      work();
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  };

  std::vector<std::thread> threads;
  attempt([&] {
    threads.reserve(count);
    for (size_t i = 0; i < count; ++i) {
      threads.push_back(start_thread("overspill-team", [&, i] {
        attempt([&] { action(i); });
        const std::scoped_lock lock(mutex);
        ++ended;
        changed.notify_one();
      }));
    }
  });
  std::unique_lock lock(mutex);
  while (!changed.wait_for(lock, kInterruptInterval, [&] { return failure || ended == count; })) {
    if (check_interrupt) unlocked(lock, [&] { attempt(check_interrupt); });
  }
  const bool failed = failure != nullptr;
  lock.unlock();
  if (failed && stop) stop();
  for (std::thread& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
}

void run_on_openmp_team(size_t count, const std::function<void(size_t)>& action) {
  struct Work {
    size_t count;
    const std::function<void(size_t)>& action;
    std::atomic<size_t> next = 0;
  } work{count, action};
  const auto take_parts = [](void* shared) {
    Work& own = *static_cast<Work*>(shared);
    for (size_t part = own.next++; part < own.count; part = own.next++) own.action(part);
  };
  using Parallel = void (*)(void (*)(void*), void* data, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  // Zero is the usual size of the team. Any other would start or end threads.
  parallel != nullptr&& count > 1 ? parallel(take_parts, &work, 0, 0) : take_parts(&work);
}

}  // namespace overspill
