#include "engine/core.h"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>

#include "overspill/error.h"

namespace overspill {
namespace {

constexpr size_t kQueueDepth = 8;

// A worker sleeps through its reads and writes, so even a small machine needs several to keep a
// drive busy.
size_t worker_count() {
  cpu_set_t cpus;
  const int count = sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
  return std::clamp(count, 8, 32);
}

std::vector<BlockIo> make_ios(Core& core) {
  std::vector<BlockIo> ios;
  for (size_t i = worker_count(); i > 0; --i) ios.emplace_back(core.new_queue(), core.traffic);
  return ios;
}

}  // namespace

Core::Core(EngineOptions engine_options)
    : options(std::move(engine_options)),
      process_id(getpid()),
      backend(choose_backend(options.io)),
      drives(options.paths),
      frames(options.memory_bytes),
      read_ahead(frames, workers),
      pager(frames, workers, read_ahead, options.lease_timeout),
      workers(mutex, frames, drives, make_ios(*this),
              {[this] { read_ahead.advance(); }, options.check_interrupt}) {
  if (!backend.note.empty()) notes.push_back(backend.note);
  if (!drives.direct()) {
    notes.emplace_back(
        "A folder in `paths` has no direct I/O, so ordinary file I/O through the page cache is "
        "used. A local ext4 or XFS folder is faster.");
  }
}

Lock Core::enter() {
  if (forked()) {
    throw Error(
        "A paged tensor was used in a forked process, such as a data-loader worker. Use the model "
        "in the process that made it, or hand the worker a copy (tensor.clone()).");
  }
  Lock lock(mutex);
  workers.throw_if_failed();
  return lock;
}

bool Core::forked() const { return getpid() != process_id; }

std::unique_ptr<IoQueue> Core::new_queue() const {
  auto queue = make_queue(backend.backend, kQueueDepth);
  return options.wrap_queue ? options.wrap_queue(std::move(queue)) : std::move(queue);
}

}  // namespace overspill
