// The threads that do all reading, updating and writing, and their queue of tasks.
//
// A task names a goal for some chunks, and the worker that takes the task decides what is left to
// do. So a task whose goal has been reached does nothing, and a busy chunk is skipped: the caller
// that needs the goal asks again. Every method is called with the engine's lock held.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <span>
#include <thread>
#include <vector>

#include "base/spin_damper.h"
#include "engine/node.h"

namespace overspill {

enum class Goal : uint8_t {
  kCurrent,  // no pending update, and loaded if there is a frame
  kSummed,   // the sum of squares is known
  kStored,   // not dirty
};

enum class Priority : uint8_t { kAwaited, kWriteBack, kReadAhead, kBackground };

class Workers {
 public:
  // Construction and destruction are without the lock.
  explicit Workers(Core& core);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  [[nodiscard]] static bool reached(const Node& node, size_t chunk, Goal goal);

  // Whether reaching the goal takes a write, while a full drive stops writes.
  [[nodiscard]] bool lacks_space(const Node& node, size_t chunk, Goal goal) const;

  // Queues the chunks that have not reached the goal.
  void request(const NodeRef& node, std::span<const size_t> chunks, Goal goal, Priority priority);
  void request_all(const NodeRef& node, Goal goal, Priority priority);

  // Waits until every chunk has reached the goal. The lock is released meanwhile.
  void reach_all(Lock& lock, const NodeRef& node, Goal goal);

  // Each waits until updates are applied: the node's, the weights', or all that read a gradient.
  void apply_pending(Lock& lock, const NodeRef& node);
  void apply_all(Lock& lock, std::span<const NodeRef> weights);
  void apply_readers(Lock& lock, const NodeRef& node);

  // Sleeps until some task advances or notify() is called, or for a moment at most. Throws
  // StorageError, which does not stick, after too long a wait for disk space.
  void wait(Lock& lock);
  void notify() { progress_.notify_all(); }
  void announce();  // like notify(), for a job that has got something done
  void notify_staging() { job_ended_.notify_all(); }  // a buffer has come back

  void fail(std::exception_ptr failure);  // the first one sticks
  void throw_if_failed() const;
  [[nodiscard]] size_t pending_tasks() const;

 private:
  struct Task {
    NodeRef node;
    std::vector<size_t> chunks;
    Goal goal;
    Priority priority;
  };

  void serve(BlockIo& io);
  void run_first(std::deque<Task>& queue, BlockIo& io, Lock& lock);
  void run(const Task& task, BlockIo& io, Lock& lock);
  void retry_writes(BlockIo& io, Lock& lock);
  void stop();

  Core& core_;
  std::vector<BlockIo> ios_;  // one for each thread, which uses it without the lock
  std::vector<std::thread> threads_;

  // The engine's lock guards all below.
  SpinDamper spin_damper_;
  std::array<std::deque<Task>, 4> queues_;  // by priority
  size_t running_ = 0;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::chrono::duration<double> time_waited_{};
  std::chrono::duration<double> next_interrupt_check_{};  // in terms of time_waited_
  std::condition_variable task_ready_;
  std::condition_variable job_ended_;  // for workers that lack staging
  std::condition_variable progress_;   // for callers
};

std::vector<size_t> chunk_range(size_t first, size_t end);

}  // namespace overspill
