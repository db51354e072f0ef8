// Takes the place of the C library's threads, locks and clock. All threads run in turn on one real
// one, so the product's own code is tested unchanged, and a seed replays exactly.
#include <cxxabi.h>
#include <pthread.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <ctime>
#include <deque>
#include <limits>
#include <vector>

#include "simulator/random.h"
#include "simulator/threads.h"

namespace overspill::simulator {
namespace {

constexpr int64_t kSecond = 1'000'000'000;
constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
constexpr int64_t kSwitchTime = 1'000;
constexpr int64_t kLongestRun = 60 * kSecond;  // an honest seed takes well under a second
constexpr size_t kStackBytes = 256 << 10;

struct Fiber {
  ucontext_t context{};
  std::array<std::byte, 2 * sizeof(void*)> exceptions{};  // the C++ runtime's, for each thread
  void* (*start)(void*) = nullptr;
  void* argument = nullptr;
  void* stack = nullptr;
  const void* waits_for = nullptr;  // null while it can run
  int64_t deadline = kNever;
  bool timed_out = false;
  bool ended = false;
};

class Scheduler {
 public:
  explicit Scheduler(uint64_t seed)
      : random_(seed), preempt_one_in_(random_.pick<uint64_t>({2, 5, 20, 200})) {
    live_.push_back(current_ = &fibers_.emplace_back());
  }

  [[nodiscard]] int64_t now() const { return now_; }

  Fiber* spawn(void* (*start)(void*), void* argument, void (*entry)()) {
    Fiber& fiber = fibers_.emplace_back();
    fiber.start = start;
    fiber.argument = argument;
    if (spare_stacks_.empty()) {
      spare_stacks_.push_back(
          mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    }
    fiber.stack = spare_stacks_.back();
    spare_stacks_.pop_back();
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, kStackBytes};
    sigemptyset(&fiber.context.uc_sigmask);  // so that the alarm ends a loop that never yields
    makecontext(&fiber.context, entry, 0);
    return live_.emplace_back(&fiber);
  }

  void run_current() {
    current_->start(current_->argument);
    current_->ended = true;
    std::erase(live_, current_);
    wake_all(current_);
    switch_away();
  }

  void join(Fiber* fiber) {
    while (!fiber->ended) block(fiber);
    spare_stacks_.push_back(fiber->stack);
  }

  void maybe_yield() {
    if (random_.one_in(preempt_one_in_)) switch_away();
  }

  // Returns false if the deadline came first.
  bool block(const void* reason, int64_t deadline = kNever) {
    current_->waits_for = reason;
    current_->deadline = deadline;
    current_->timed_out = false;
    switch_away();
    return !current_->timed_out;
  }

  void wake_all(const void* reason) {
    for (Fiber* fiber : live_) {
      if (fiber->waits_for == reason) fiber->waits_for = nullptr;
    }
  }

  void wake_one(const void* reason) {
    if (Fiber* fiber = any_that_waits_for(reason)) fiber->waits_for = nullptr;
  }

 private:
  Fiber* any_that_waits_for(const void* reason) {
    const auto count = std::ranges::count(live_, reason, &Fiber::waits_for);
    if (count == 0) return nullptr;
    uint64_t skipped = random_.below(count);
    return *std::ranges::find_if(
        live_, [&](const Fiber* fiber) { return fiber->waits_for == reason && skipped-- == 0; });
  }

  Fiber* choose() {
    for (now_ += kSwitchTime;;) {
      if (now_ > kLongestRun) fail("it hangs: a minute has passed");
      int64_t earliest = kNever;
      for (Fiber* fiber : live_) {
        if (fiber->waits_for == nullptr) continue;
        earliest = std::min(earliest, fiber->deadline);
        fiber->timed_out = fiber->deadline <= now_;
        if (fiber->timed_out) fiber->waits_for = nullptr;
      }
      if (Fiber* runnable = any_that_waits_for(nullptr)) return runnable;
      if (earliest == kNever) fail("it hangs: every thread waits for another");
      now_ = earliest;
    }
  }

  void switch_away() {
    Fiber* from = current_;
    current_ = choose();
    if (current_ == from) return;
    const int error = errno;
    void* exceptions = abi::__cxa_get_globals();
    std::memcpy(from->exceptions.data(), exceptions, from->exceptions.size());
    std::memcpy(exceptions, current_->exceptions.data(), from->exceptions.size());
    swapcontext(&from->context, &current_->context);
    errno = error;
  }

  Random random_;
  uint64_t preempt_one_in_;
  std::deque<Fiber> fibers_;
  std::vector<Fiber*> live_;
  std::vector<void*> spare_stacks_;
  Fiber* current_;
  int64_t now_ = kSecond;
};

Scheduler* scheduler = nullptr;  // until it is set there is one thread, which needs no locks

int64_t nanoseconds(const timespec& time) { return time.tv_sec * kSecond + time.tv_nsec; }

int& is_locked(pthread_mutex_t* mutex) { return *reinterpret_cast<int*>(mutex); }

int wait_on(pthread_cond_t* condition, pthread_mutex_t* mutex, int64_t deadline) {
  is_locked(mutex) = 0;
  scheduler->wake_all(mutex);
  const bool woken = scheduler->block(condition, deadline);
  pthread_mutex_lock(mutex);
  return woken ? 0 : ETIMEDOUT;
}

}  // namespace

void schedule_threads(uint64_t seed) { scheduler = new Scheduler(seed); }

}  // namespace overspill::simulator

using overspill::simulator::scheduler;
namespace sim = overspill::simulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

int pthread_create(pthread_t* thread, const pthread_attr_t* /*attributes*/, void* (*start)(void*),
                   void* argument) noexcept {
  *thread = reinterpret_cast<pthread_t>(
      scheduler->spawn(start, argument, [] { scheduler->run_current(); }));
  return 0;
}

int pthread_join(pthread_t thread, void** /*result*/) {
  scheduler->join(reinterpret_cast<sim::Fiber*>(thread));
  return 0;
}

int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  if (scheduler == nullptr) return 0;
  scheduler->maybe_yield();
  while (sim::is_locked(mutex) != 0) scheduler->block(mutex);
  sim::is_locked(mutex) = 1;
  return 0;
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
  if (scheduler == nullptr) return 0;
  sim::is_locked(mutex) = 0;
  scheduler->wake_all(mutex);
  scheduler->maybe_yield();
  return 0;
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
  return sim::wait_on(condition, mutex, sim::kNever);
}

int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t /*clock*/,
                           const timespec* deadline) {
  return sim::wait_on(condition, mutex, sim::nanoseconds(*deadline));
}

// What the C++ library calls instead before glibc 2.30.
int pthread_cond_timedwait(pthread_cond_t* condition, pthread_mutex_t* mutex,
                           const timespec* deadline) {
  return sim::wait_on(condition, mutex, sim::nanoseconds(*deadline));
}

int pthread_cond_signal(pthread_cond_t* condition) noexcept {
  if (scheduler != nullptr) scheduler->wake_one(condition);
  return 0;
}

int pthread_cond_broadcast(pthread_cond_t* condition) noexcept {
  if (scheduler != nullptr) scheduler->wake_all(condition);
  return 0;
}

int nanosleep(const timespec* duration, timespec* /*left*/) {
  scheduler->block(duration, scheduler->now() + sim::nanoseconds(*duration));
  return 0;
}

int clock_gettime(clockid_t /*clock*/, timespec* time) noexcept {
  const int64_t now = scheduler != nullptr ? scheduler->now() : 0;
  *time = {now / sim::kSecond, now % sim::kSecond};
  return 0;
}

// A manifest's date is among the bytes that faults hit.
time_t time(time_t* result) noexcept { return result != nullptr ? *result = 0 : 0; }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
