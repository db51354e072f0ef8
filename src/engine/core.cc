#include "engine/core.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "base/threads.h"
#include "overspill/error.h"

namespace overspill {
namespace {

constexpr uint64_t kMostElements = uint64_t{1} << 47;

// A worker sleeps through its reads and writes, so even a small machine needs many to keep a drive
// busy: as many as the staging buffers can serve, at three for an update.
size_t worker_count(const Layout& layout) {
  return std::clamp<size_t>(
      std::max<size_t>(usable_cores(), layout.staging_bytes / kMaxChunkBytes / 3), 8,
      IoTuning::kMostDefaultThreads);
}

EngineOptions checked(EngineOptions options) {
  const uint64_t elements = options.chunk_elements;
  const uint64_t least = kIoAlignment / element_bytes(DType::kBFloat16);
  const uint64_t most = EngineOptions().chunk_elements;
  if (!std::has_single_bit(elements) || elements < least || elements > most) {
    throw ConfigError(fmt::format("chunk_elements is {}. Give a power of two from {} to {}.",
                                  elements, least, most));
  }
  return options;
}

IoTuning completed(IoTuning tuning, const Layout& layout) {
  if (tuning.block_bytes == 0 || tuning.block_bytes % kIoAlignment != 0 ||
      tuning.threads > IoTuning::kMostThreads) {
    throw ConfigError(
        fmt::format("The I/O block size must be a multiple of 4KiB, and the threads at most {}.",
                    IoTuning::kMostThreads));
  }
  if (tuning.threads == 0) tuning.threads = worker_count(layout);
  return tuning;
}

}  // namespace

Core::Core(EngineOptions engine_options)
    : options(checked(std::move(engine_options))),
      process_id(getpid()),
      backend(choose_backend(options.io)),
      queue_supply(backend.backend, options),
      drives(options.paths, new_queue),
      frames(options.memory_bytes / std::max<size_t>(options.local_ranks, 1),
             {.local_ranks = options.local_ranks}, options.end_a_copy != nullptr,
             options.policy != nullptr ? *options.policy : kHostPolicy),
      tuning(completed(options.io_tuning, frames.layout())),
      pager(*this, {.local_ranks = options.local_ranks}) {
  if (!backend.note.empty()) notes.push_back(backend.note);
  if (const auto note = queue_supply.end_start()) notes.push_back(*note);
  std::ranges::copy(drives.notes(), std::back_inserter(notes));
}

Lock Core::enter() {
  if (forked()) {
    throw Error(
        "A paged tensor was used in a forked process, such as a data-loader worker. Use the model "
        "in the process that made it, or hand the worker a copy (tensor.clone()).");
  }
  Lock lock(mutex);
  workers.throw_if_failed();
  shortage.note_call();
  return lock;
}

bool Core::forked() const { return getpid() != process_id; }

void Core::add(Node& node) {
  node.birth = ++births;
  nodes.insert(&node);
  if (node.role != Role::kStashed) tensor_bytes += node.room_bytes;
  if (node.role == Role::kWeight) weight_bytes += node.room_bytes;
  if (node.borrowed) borrowed_bytes += node.room_bytes;
  if (node.stash_rank > 0) ranked_stash_bytes += node.room_bytes;
  frames.residency().add(node);
}

void Core::remove(Node& node) {
  nodes.erase(&node);
  if (node.role != Role::kStashed) tensor_bytes -= node.room_bytes;
  if (node.role == Role::kWeight) weight_bytes -= node.room_bytes;
  if (node.borrowed) borrowed_bytes -= node.room_bytes;
  if (node.stash_rank > 0) ranked_stash_bytes -= node.room_bytes;
  frames.residency().remove(node);
}

void Core::expect_writes(Node& node) {
  if (std::exchange(node.borrowed, false)) borrowed_bytes -= node.room_bytes;
}

bool Core::can_keep_stash(uint64_t size_bytes) const {
  return ranked_stash_bytes + size_bytes <= spare_resident_bytes();
}

uint64_t Core::spare_resident_bytes() const {
  return spare_bytes_beside(std::max(tensor_bytes, pager.footprint().total_bytes), frames.layout(),
                            pager.largest_tensor_bytes());
}

TensorRef create_piece(const std::shared_ptr<Core>& core, uint64_t size_bytes, uint64_t rank) {
  Lock lock = core->enter();
  auto node =
      std::make_shared<Node>(core->frames, plain_format(DType::kByte), size_bytes, Role::kStashed,
                             core->next_key++, core->options.chunk_elements, nullptr);
  node->stash_rank = rank;
  // A piece is written once and read once, so it gains less from resident room than any tensor.
  if (rank > 0 && core->can_keep_stash(node->room_bytes)) core->frames.make_resident(*node);
  core->disk_space.claim(lock, *node);
  core->add(*node);
  return std::make_shared<Tensor>(core, std::move(node));
}

TensorRef create_tensor(const std::shared_ptr<Core>& core, const Format& format, uint64_t count,
                        Role role, std::optional<uint64_t> key,
                        std::shared_ptr<const Source> source) {
  if (count > kMostElements) throw Error(fmt::format("{} elements are too many.", count));
  Lock lock = core->enter();
  // State is updated a chunk at a time, so its size asks nothing of the budget.
  if (role == Role::kWeight || role == Role::kGradient) {
    core->pager.provide_for(lock, {.largest_tensor_bytes = format.size_bytes(count)});
  }
  auto node =
      std::make_shared<Node>(core->frames, format, count, role, key ? *key : core->next_key++,
                             core->options.chunk_elements, std::move(source));
  core->frames.make_resident(*node);
  // A gradient of zeros may exist beside its predecessor, so it claims space when it is written.
  if (role != Role::kGradient && !node->borrowed) core->disk_space.claim(lock, *node);
  core->add(*node);
  return std::make_shared<Tensor>(core, std::move(node));
}

}  // namespace overspill
