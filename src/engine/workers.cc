#include "engine/workers.h"

#include <algorithm>
#include <numeric>

#include "base/defer.h"
#include "base/threads.h"
#include "base/unlocked.h"
#include "engine/chunk_job.h"
#include "engine/core.h"

namespace overspill {
namespace {

// Plain reads and writes go in batches. An update is a batch already, of its several tensors.
constexpr size_t kChunksPerBatch = 4;

uint8_t bit_of(Priority priority) { return 1U << static_cast<unsigned>(priority); }

// Whether a worker that took the chunk now would have to skip the chunk.
bool blocked(const Node& node, size_t chunk, Goal goal) {
  if (node.chunks[chunk].busy) return true;
  if (goal == Goal::kStored) return node.writers > 0;
  if (!node.awaits_update(chunk)) return node.chunks[chunk].overwriting();
  return node.pending->is_blocked(chunk);
}

// How many of the tensors that the goal involves have no frame to work in.
size_t staging_needed(const Node& node, size_t chunk, Goal goal) {
  if (goal == Goal::kSummed) return node.placed() ? 0 : 1;
  if (goal == Goal::kStored || !node.awaits_update(chunk)) return 0;
  return std::ranges::count(node.pending->outputs, nullptr, &Node::frame) +
         (node.pending->gradient->placed() ? 0 : 1);
}

}  // namespace

std::vector<size_t> chunk_range(size_t first, size_t end) {
  std::vector<size_t> chunks(end - first);
  std::iota(chunks.begin(), chunks.end(), first);
  return chunks;
}

Workers::Workers(Core& core) : core_(core) {
  while (ios_.size() < core.tuning.threads) ios_.push_back(core.new_io());
  threads_.reserve(ios_.size());
  try {
    for (BlockIo& io : ios_) {
      threads_.push_back(start_thread("overspill", [this, &io] { serve(io); }));
    }
  } catch (...) {
    stop();
    throw;
  }
}

Workers::~Workers() { stop(); }

void Workers::stop() {
  {
    const std::scoped_lock lock(core_.mutex);
    stopping_ = true;
  }
  task_ready_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

bool Workers::reached(const Node& node, size_t chunk, Goal goal) {
  const Chunk& state = node.chunks[chunk];
  switch (goal) {
    case Goal::kCurrent:
      return !node.awaits_update(chunk) && (state.state != ChunkState::kAbsent || !node.placed());
    case Goal::kSummed:
      return node.chunks[chunk].sum_of_squares.has_value();
    case Goal::kStored:
      break;
  }
  return !state.dirty();
}

bool Workers::lacks_space(const Node& node, size_t chunk, Goal goal) const {
  if (!core_.shortage.stops_writes() || goal == Goal::kSummed) return false;
  return goal == Goal::kStored || (node.awaits_update(chunk) &&
                                   !std::ranges::all_of(node.pending->outputs, &Node::resident));
}

void Workers::request(const NodeRef& node, std::span<const size_t> chunks, Goal goal,
                      Priority priority) {
  std::deque<Task>& queue = queues_.at(static_cast<size_t>(priority));
  const bool single = goal == Goal::kSummed || (goal == Goal::kCurrent && node->pending);
  size_t room_in_batch = 0;
  for (const size_t chunk : chunks) {
    uint8_t& queued = node->chunks[chunk].queued;
    if ((queued & bit_of(priority)) != 0 || reached(*node, chunk, goal)) continue;
    if (lacks_space(*node, chunk, goal)) {
      if (priority == Priority::kAwaited) core_.shortage.note_need();
      continue;
    }
    if (priority == Priority::kAwaited && blocked(*node, chunk, goal)) continue;
    if (room_in_batch == 0) {
      queue.push_back({node, {}, goal, priority});
      task_ready_.notify_one();
      room_in_batch = single ? 1 : kChunksPerBatch;
    }
    queue.back().chunks.push_back(chunk);
    queued |= bit_of(priority);  // last, in case memory has run out
    --room_in_batch;
  }
}

void Workers::request_all(const NodeRef& node, Goal goal, Priority priority) {
  request(node, chunk_range(0, node->chunks.size()), goal, priority);
}

void Workers::reach_all(Lock& lock, const NodeRef& node, Goal goal) {
  std::vector<size_t> chunks = chunk_range(0, node->chunks.size());
  while (true) {
    std::erase_if(chunks, [&](size_t chunk) { return reached(*node, chunk, goal); });
    if (chunks.empty()) return;
    request(node, chunks, goal, Priority::kAwaited);
    wait(lock);
    node->throw_source_failure();
  }
}

void Workers::apply_pending(Lock& lock, const NodeRef& node) {
  while (node->pending) {
    const NodeRef weight = node->pending->outputs.front();
    reach_all(lock, weight, Goal::kCurrent);
  }
}

void Workers::apply_all(Lock& lock, std::span<const NodeRef> weights) {
  for (const NodeRef& weight : weights) {
    if (weight->pending) request_all(weight, Goal::kCurrent, Priority::kAwaited);
  }
  for (const NodeRef& weight : weights) apply_pending(lock, weight);
}

void Workers::apply_readers(Lock& lock, const NodeRef& node) {
  while (!node->readers.empty()) {
    const NodeRef weight = node->readers.front()->outputs.front();
    apply_pending(lock, weight);
  }
}

void Workers::wait(Lock& lock) {
  throw_if_failed();
  const bool needs_space = core_.shortage.take_need();
  if (needs_space && core_.shortage.ask_for_retry()) task_ready_.notify_one();
  const auto start = Clock::now();
  const Clock::duration busy_before = core_.traffic.busy.total();
  progress_.wait_for(lock, kInterruptInterval);
  const auto end = Clock::now();
  core_.meter.count_wait(start, end, core_.traffic.busy.total() - busy_before);
  spin_damper_.note_wait(end - start);
  time_waited_ += end - start;
  if (core_.options.check_interrupt && time_waited_ >= next_interrupt_check_) {
    next_interrupt_check_ = time_waited_ + kInterruptInterval;
    unlocked(lock, core_.options.check_interrupt);
  }
  throw_if_failed();
  if (!needs_space) return;
  if (const auto line = core_.shortage.count_wait(end - start); line && core_.options.warn) {
    unlocked(lock, [&] { core_.options.warn(*line); });
  }
}

void Workers::fail(std::exception_ptr failure) {
  if (!failure_) failure_ = std::move(failure);
  progress_.notify_all();
}

void Workers::throw_if_failed() const {
  if (failure_) std::rethrow_exception(failure_);
}

size_t Workers::pending_tasks() const {
  size_t count = running_;
  for (const auto& queue : queues_) count += queue.size();
  return count;
}

void Workers::serve(BlockIo& io) {
  Lock lock(core_.mutex);
  while (!stopping_) {
    const bool retries = core_.shortage.retry_is_due();
    auto* queue = std::ranges::find_if(queues_, [](const auto& tasks) { return !tasks.empty(); });
    if (!retries && queue == queues_.end()) {
      task_ready_.wait(lock);
      continue;
    }
    ++running_;
    try {
      retries ? retry_writes(io, lock) : run_first(*queue, io, lock);
    } catch (...) {
      fail(std::current_exception());
    }
    --running_;
    job_ended_.notify_all();
    std::ranges::for_each(core_.snapshot_readers, &SnapshotReader::wake);
    retries ? notify() : announce();
  }
}

void Workers::retry_writes(BlockIo& io, Lock& lock) {
  const Defer ended([&] { core_.shortage.end_retry(); });
  bool refused = false;
  for (Shortage::Parked& parked : core_.shortage.begin_retry()) {
    const NodeRef node = parked.node.lock();
    if (!node || node->abandoned()) continue;
    const Chunk& chunk = node->chunks[parked.chunk];
    if (!chunk.block || !chunk.block->memory) continue;
    if (!refused && !chunk.busy) {
      refused = !ChunkJob(core_, io, lock).unpark(node, parked.chunk);
      if (!refused) continue;
    }
    core_.shortage.note_parked(std::move(parked));
  }
}

void Workers::run_first(std::deque<Task>& queue, BlockIo& io, Lock& lock) {
  const Task task = std::move(queue.front());
  queue.pop_front();
  if (!failure_) run(task, io, lock);
  const bool has_freed_room = task.node->idle() && !task.node->resident();
  if (has_freed_room && !failure_ && !stopping_) core_.read_ahead.advance();
}

// A caller cannot go on while its awaited tasks are still queued, and waking the caller for every
// chunk would take a core from the workers.
void Workers::announce() {
  if (failure_ || queues_.at(static_cast<size_t>(Priority::kAwaited)).empty()) {
    progress_.notify_all();
  }
}

void Workers::run(const Task& task, BlockIo& io, Lock& lock) {
  const NodeRef& node = task.node;
  const auto wanted = [&](size_t chunk) {
    return !reached(*node, chunk, task.goal) && !blocked(*node, chunk, task.goal) &&
           !lacks_space(*node, chunk, task.goal);
  };

  for (const size_t chunk : task.chunks) {
    job_ended_.wait(lock, [&] {
      return !wanted(chunk) ||
             staging_needed(*node, chunk, task.goal) <= core_.frames.free_staging();
    });
    node->chunks[chunk].queued &= ~bit_of(task.priority);
    if (node->abandoned()) {
      node->move_state(chunk, ChunkState::kDirty, ChunkState::kClean);
    } else if (wanted(chunk) && task.goal == Goal::kSummed) {
      ChunkJob(core_, io, lock).sum(node, chunk);
    } else if (wanted(chunk) && task.goal == Goal::kCurrent && node->awaits_update(chunk)) {
      ChunkJob(core_, io, lock).update(std::shared_ptr(node->pending), chunk);
    }
  }

  std::vector<size_t> batch = task.chunks;
  std::erase_if(batch, [&](size_t chunk) {
    return !wanted(chunk) || (task.goal == Goal::kCurrent && node->awaits_update(chunk));
  });
  if (batch.empty() || node->abandoned()) return;
  if (task.goal == Goal::kStored) ChunkJob(core_, io, lock).store(node, batch);
  if (task.goal != Goal::kCurrent) return;
  try {
    ChunkJob(core_, io, lock).load(node, batch, task.priority == Priority::kReadAhead);
  } catch (const StorageError&) {
    if (!node->borrowed) throw;
    node->source_failure = std::current_exception();
  }
}

}  // namespace overspill
