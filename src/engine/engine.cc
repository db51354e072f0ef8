#include "overspill/engine.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <unordered_set>

#include "base/defer.h"
#include "base/unlocked.h"
#include "engine/core.h"
#include "optim/registry.h"
#include "optim/update.h"
#include "overspill/error.h"

namespace overspill {
namespace {

// Around an acquire, the caller allocates and frees temporaries of the operands' sizes. malloc may
// keep as much freed memory as the tensors leave unused of the budget.
void watch_heap(Core& core, Lock& lock, std::span<const Operand> operands) {
  uint64_t total_bytes = 0;
  uint64_t written_bytes = 0;
  for (const Operand& operand : operands) {
    total_bytes += operand.node->size_bytes;
    written_bytes += operand.writes ? operand.node->size_bytes : 0;
  }
  const Layout& layout = core.frames.layout();
  const uint64_t taken_bytes = std::max(core.tensor_bytes, core.pager.footprint().total_bytes);
  const uint64_t slack_bytes = layout.heap_slack_bytes + core.extra_heap_slack_bytes +
                               layout.resident_bytes - std::min(layout.resident_bytes, taken_bytes);
  unlocked(lock, [&] { core.heap.note(total_bytes, written_bytes, slack_bytes); });
}

using NamedTensors = std::vector<std::pair<std::string_view, TensorRef>>;

// The weight first and the gradient last. Every fault must be found here, since an error in a
// worker would stick.
NamedTensors checked_operands(const UpdateRule& rule, const UpdateTensors& tensors) {
  const std::vector<StateOperand> state = state_operands(rule);
  NamedTensors named{{kWeightOperand, tensors.weight}};
  if (tensors.remainder || remainder_type(tensors.weight->type())) {
    named.emplace_back(kRemainderOperand, tensors.remainder);
  }
  if (tensors.moments.size() != state.size()) {
    throw Error(fmt::format("This update of {} keeps {} moments, but got {}. See state_operands.",
                            rule.algorithm, state.size(), tensors.moments.size()));
  }
  for (size_t i = 0; i < state.size(); ++i) named.emplace_back(state[i].name, tensors.moments[i]);
  named.emplace_back(kGradientOperand, tensors.gradient);

  std::unordered_set<const Tensor*> distinct;
  std::vector<UpdateOperand> operands;
  for (const auto& [name, tensor] : named) {
    if (!tensor || tensor->count() != tensors.weight->count() ||
        !distinct.insert(tensor.get()).second) {
      throw Error(
          "A weight, its gradient and its optimizer state do not match in number or length. After "
          "changing a parameter's shape or type, make a new optimizer.");
    }
    operands.push_back({name, &tensor->format()});
  }
  check_update(rule, operands);
  return named;
}

}  // namespace

Engine::Engine(const EngineOptions& options)
    : core_(new Core(options), [](Core* core) {
        if (!core->forked()) delete core;
      }) {}

const std::vector<std::string>& Engine::notes() const { return core_->notes; }

Meter& Engine::meter() const {
  if (core_->forked()) core_->enter();
  return core_->meter;
}

const QueueFactory& Engine::queues() const { return core_->new_queue; }

void Engine::expect(uint64_t largest_tensor_bytes, uint64_t new_bytes, uint64_t new_state_bytes,
                    uint64_t new_borrowed_bytes) {
  Lock lock = core_->enter();
  core_->pager.provide_for(lock, {.largest_tensor_bytes = largest_tensor_bytes});
  const uint64_t total_bytes = core_->tensor_bytes + new_bytes;
  const uint64_t paged_bytes =
      core_->weight_bytes + new_bytes - std::min(new_bytes, new_state_bytes);
  core_->pager.plan_for(lock, {core_->weight_bytes, paged_bytes, total_bytes,
                               core_->pager.footprint().wished_window_bytes});
  using enum DiskSpace::Coming;
  const DiskSpace::Coming with_weights = new_state_bytes == 0 ? kWeights : kBoth;
  core_->disk_space.expect(lock, new_bytes, new_borrowed_bytes,
                           largest_tensor_bytes == 0 ? kTraining : with_weights);
}

void Engine::expect_writes(const TensorRef& tensor) {
  const Lock lock = core_->enter();
  core_->expect_writes(*node_of(tensor));
}

uint64_t Engine::set_aside(uint64_t largest_tensor_bytes, uint64_t cache_bytes) {
  Lock lock = core_->enter();
  core_->pager.provide_for(
      lock, {.largest_tensor_bytes = largest_tensor_bytes, .cache_bytes = cache_bytes});
  return core_->frames.layout().cache_bytes;
}

Capacity Engine::capacity() const {
  const Lock lock = core_->enter();
  const Layout& layout = core_->frames.layout();
  return {layout.window_bytes, layout.resident_bytes, core_->spare_resident_bytes()};
}

void Engine::widen_window(uint64_t window_bytes) {
  Lock lock = core_->enter();
  Footprint footprint = core_->pager.footprint();
  if (window_bytes <= footprint.wished_window_bytes) return;
  footprint.wished_window_bytes = window_bytes;
  core_->pager.plan_for(lock, footprint);
}

void Engine::begin_hold() {
  const Lock lock = core_->enter();
  core_->pager.end_hold();
  core_->frames.residency().begin_hold();
}

void Engine::end_hold() {
  const Lock lock = core_->enter();
  core_->pager.end_hold();
}

std::span<std::byte> Engine::arena() const { return core_->frames.span(); }

TensorRef Engine::create_weight(DType type, uint64_t count, std::shared_ptr<const Source> source) {
  return create_tensor(core_, plain_format(type), count, Role::kWeight, std::nullopt,
                       std::move(source));
}

TensorRef Engine::create_state(const Format& format, uint64_t count) {
  check_format(format);
  return create_tensor(core_, format, count, Role::kState);
}

TensorRef Engine::create_gradient(const TensorRef& weight, DType type, uint64_t count) {
  Node& owner = *node_of(weight);
  {
    const Lock lock = core_->enter();
    core_->frames.mark_trained(owner);
  }
  return create_tensor(core_, plain_format(type), count, Role::kGradient,
                       owner.key | kGradientKeyBit);
}

std::vector<std::unique_ptr<Lease>> Engine::acquire(std::span<const Access> accesses,
                                                    bool in_order) {
  std::vector<std::unique_ptr<Lease>> leases;
  std::vector<Operand> operands;
  std::unordered_set<const Tensor*> distinct;
  for (const Access& access : accesses) {
    operands.emplace_back(node_of(access.tensor), access);
    leases.emplace_back(new Lease(access.tensor));
    if (!distinct.insert(access.tensor.get()).second) {
      throw Error("A tensor was asked for twice at once. Put all its ranges in one access.");
    }
  }
  Lock lock = core_->enter();
  for (const Operand& operand : operands) operand.node->coming_writers += operand.writes ? 1 : 0;
  const Defer arrived([&] {
    for (const Operand& operand : operands) operand.node->coming_writers -= operand.writes ? 1 : 0;
  });
  for (const Operand& operand : operands) {
    if (!operand.writes) continue;
    core_->disk_space.claim_for_write(lock, *operand.node);
    core_->versions.detach(lock, operand.node);
  }
  watch_heap(*core_, lock, operands);
  core_->pager.acquire(lock, operands, in_order);
  for (size_t i = 0; i < leases.size(); ++i) {
    leases[i]->held_ = true;
    leases[i]->data_ = operands[i].node->frame;
    leases[i]->writes_ = operands[i].writes;
    leases[i]->chunks_ = std::move(operands[i].chunks);
  }
  return leases;
}

std::unique_ptr<Lease> Engine::lease(const TensorRef& tensor, AccessMode mode) {
  const Access access{tensor, mode, {{0, node_of(tensor)->size_bytes}}};
  return std::move(acquire({&access, 1}).front());
}

void Engine::defer_update(const UpdateRule& rule, const UpdateTensors& tensors) {
  Lock lock = core_->enter();
  auto update = std::make_shared<Update>();
  update->rule = rule;
  (void)node_of(tensors.weight);  // refuses a null weight
  for (const auto& [name, tensor] : checked_operands(rule, tensors)) {
    update->names.push_back(name);
    (name == kGradientOperand ? update->gradient : update->outputs.emplace_back()) =
        node_of(tensor);
  }
  update->chunks_left = update->gradient->chunks.size();
  update->applied.resize(update->chunks_left);
  if (update->chunks_left == 0) return;
  core_->disk_space.claim_for_write(lock, *update->outputs.front());

  const auto entangled = [](const NodeRef& node) {
    return node->pending || !node->readers.empty() || !node->versions.empty();
  };
  while (update->gradient->pending || std::ranges::any_of(update->outputs, entangled)) {
    core_->workers.apply_pending(lock, update->gradient);
    for (const NodeRef& node : update->outputs) {
      core_->workers.apply_pending(lock, node);
      core_->workers.apply_readers(lock, node);
      core_->versions.detach(lock, node);
    }
  }
  for (const NodeRef& node : update->outputs) {
    node->pending = update;
    ++node->generation;
    node->requested = false;
  }
  update->gradient->readers.push_back(update.get());
  update->gradient->consumed = true;
}

void Engine::finish_update(const TensorRef& tensor) {
  Lock lock = core_->enter();
  core_->disk_space.claim_for_write(lock, *node_of(tensor));
  core_->workers.apply_pending(lock, node_of(tensor));
}

bool Engine::is_loaded(const TensorRef& tensor) const {
  const Node& node = *node_of(tensor);
  const Lock lock = core_->enter();
  const auto is_current = [&](size_t chunk) {
    return Workers::reached(node, chunk, Goal::kCurrent) && !node.chunks[chunk].overwriting();
  };
  return node.placed() && std::ranges::all_of(chunk_range(0, node.chunks.size()), is_current);
}

void Engine::read_ahead() {
  const Lock lock = core_->enter();
  core_->read_ahead.advance();
}

void Engine::prefetch(const TensorRef& tensor) {
  const NodeRef& node = node_of(tensor);
  const Lock lock = core_->enter();
  if (!node->placed() && !core_->frames.admit_guess(*node)) return;
  node->prefetched = true;
  core_->frames.residency().set_wanted(*node, true);
  core_->workers.request_all(node, Goal::kCurrent, Priority::kReadAhead);
}

void Engine::end_step() {
  Lock lock = core_->enter();
  core_->sums_requested = false;
  core_->read_ahead.advance();
  std::vector<NodeRef> in_memory;
  for (Node* node : core_->nodes) {
    const Update* update = node->pending.get();
    if (update != nullptr && update->outputs.front().get() == node &&
        update->gradient->resident() && std::ranges::all_of(update->outputs, &Node::resident)) {
      in_memory.push_back(update->outputs.front());
    }
  }
  if (core_->options.end_a_copy) {
    // A device computes meanwhile. Its forward pass will need the newest gradient's weight first.
    std::ranges::sort(in_memory, std::greater(),
                      [](const NodeRef& weight) { return weight->pending->gradient->birth; });
    for (const NodeRef& weight : in_memory) {
      core_->workers.request_all(weight, Goal::kCurrent, Priority::kBackground);
    }
  } else {
    // With no I/O to hide, an update would only take a core from an operator, whose other threads
    // would then wait.
    core_->workers.apply_all(lock, in_memory);
  }
  core_->meter.end_step();
}

void Engine::trim_heap() { core_->heap.restart(); }

void Engine::set_extra_heap_slack(uint64_t size_bytes) {
  const Lock lock = core_->enter();
  core_->extra_heap_slack_bytes = size_bytes;
}

double Engine::sum_of_squares(const TensorRef& tensor) {
  const NodeRef& node = node_of(tensor);
  if (node->format.type == DType::kByte || !node->format.is_plain()) {
    throw Error("Only floating-point tensors in a plain format have a norm.");
  }
  Lock lock = core_->enter();
  core_->workers.apply_pending(lock, node);
  // The sums come free with the writes that are queued.
  if (!node->resident()) core_->workers.request_all(node, Goal::kStored, Priority::kAwaited);
  // A caller that wants one gradient's norm wants all, so all are started, to use every core.
  const auto lacks_sums = [](const Node& other) {
    return other.resident() && other.role == Role::kGradient && other.format.type != DType::kByte &&
           other.writers == 0 && !other.pending && !other.consumed &&
           !std::ranges::all_of(other.chunks,
                                [](auto& chunk) { return chunk.sum_of_squares.has_value(); });
  };
  if (lacks_sums(*node) && !std::exchange(core_->sums_requested, true)) {
    for (Node* other : core_->nodes) {
      if (!lacks_sums(*other)) continue;
      core_->workers.request_all(other->shared_from_this(), Goal::kSummed, Priority::kAwaited);
    }
  }
  core_->workers.reach_all(lock, node, Goal::kSummed);
  double total = 0;
  for (const Chunk& chunk : node->chunks) total += chunk.sum_of_squares.value_or(0);
  return total;
}

void Engine::synchronize() {
  Lock lock = core_->enter();
  std::vector<NodeRef> weights;
  for (Node* node : core_->nodes) {
    if (node->pending) weights.push_back(node->pending->outputs.front());
  }
  core_->workers.apply_all(lock, weights);
  while (core_->workers.pending_tasks() > 0) core_->workers.wait(lock);
}

void Engine::throw_if_failed() const { core_->enter(); }

EngineStats Engine::stats() const {
  if (core_->forked()) core_->enter();
  const MeterStats pace = core_->meter.stats();
  const std::scoped_lock lock(core_->mutex);  // figures stay readable after a failure
  return {.bytes_read = core_->traffic.bytes_read,
          .bytes_written = core_->traffic.bytes_written,
          .io_wait_seconds = pace.io_wait_seconds,
          .peak_memory_bytes = core_->frames.peak_bytes(),
          .resident_bytes = core_->frames.residency().resident_bytes(),
          .disk_bytes = core_->drives.capacity_bytes(),
          .prefetch_hits = core_->pager.hits(),
          .prefetch_misses = core_->pager.misses(),
          .wasted_read_bytes = core_->frames.wasted_read_bytes(),
          .pending_tasks = core_->workers.pending_tasks(),
          .io_backend = core_->backend.backend,
          .io_tuning = core_->tuning,
          .direct_io = core_->drives.direct(),
          .drives = core_->drives.stats()};
}

const NodeRef& Engine::node_of(const TensorRef& tensor) const {
  if (!tensor || tensor->core_ != core_) throw Error("The tensor is not one of this engine's.");
  return tensor->node_;
}

void check_budget(uint64_t memory_bytes, uint64_t largest_tensor_bytes, size_t local_ranks,
                  uint64_t cache_bytes) {
  divide_budget(memory_bytes / std::max<size_t>(local_ranks, 1),
                {largest_tensor_bytes, 0, cache_bytes, local_ranks});
}

}  // namespace overspill
