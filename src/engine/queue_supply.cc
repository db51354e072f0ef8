#include "engine/queue_supply.h"

#include <fmt/format.h>

#include "overspill/error.h"

namespace overspill {

QueueSupply::QueueSupply(IoBackend backend, const EngineOptions& options)
    : preferred_(queue_factory(backend, options.io_tuning.depth, options.wrap_queue)),
      of_threads_(
          options.io == IoBackend::kAuto
              ? queue_factory(IoBackend::kThreads, options.io_tuning.depth, options.wrap_queue)
              : nullptr),
      warn_(options.warn) {}

std::unique_ptr<IoQueue> QueueSupply::make() {
  try {
    return preferred_();
  } catch (const StorageError& error) {
    if (!of_threads_) throw;
    const std::string note =
        fmt::format("Some I/O uses threads, which is slower. {}", error.what());
    std::unique_lock lock(mutex_);
    const bool warns = !note_ && started_ && warn_;
    note_ = note;
    lock.unlock();
    if (warns) warn_(note);
  }
  return of_threads_();
}

std::optional<std::string> QueueSupply::end_start() {
  const std::scoped_lock lock(mutex_);
  started_ = true;
  return note_;
}

}  // namespace overspill
