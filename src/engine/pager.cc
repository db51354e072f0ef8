#include "engine/pager.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "base/unlocked.h"
#include "engine/core.h"
#include "overspill/error.h"

namespace overspill {
namespace {

Node& node_of_tenant(Tenant* tenant) { return static_cast<Node&>(*tenant); }

void sort_unique(std::vector<size_t>& chunks) {
  std::ranges::sort(chunks);
  chunks.erase(std::unique(chunks.begin(), chunks.end()), chunks.end());
}

// Asks for what the operand still lacks, and returns whether the operand is ready.
bool request_missing(Workers& workers, const Operand& operand) {
  const Node& node = *operand.node;
  // Even a chunk that will be overwritten needs its update: the moments must move.
  const std::vector<size_t>& needed = node.pending ? operand.chunks : operand.reads;
  workers.request(operand.node, needed, Goal::kCurrent, Priority::kAwaited);
  const auto current = [&](size_t chunk) { return Workers::reached(node, chunk, Goal::kCurrent); };
  const auto busy = [&](size_t chunk) { return node.chunks[chunk].busy; };
  return std::ranges::all_of(needed, current) &&
         (!operand.writes || std::ranges::none_of(operand.chunks, busy));
}

}  // namespace

Operand::Operand(NodeRef tensor, const Access& access)
    : node(std::move(tensor)), writes(access.mode != AccessMode::kRead) {
  const uint64_t chunk_bytes = node->chunk_bytes;
  for (const auto [begin, end] : access.ranges) {
    if (begin > end || end > node->size_bytes) {
      throw Error(fmt::format("Bytes {} to {} lie outside a tensor of {} bytes.", begin, end,
                              node->size_bytes));
    }
    if (begin == end) continue;
    for (size_t chunk = begin / chunk_bytes; chunk * chunk_bytes < end; ++chunk) {
      const uint64_t start = chunk * chunk_bytes;
      const bool covered = begin <= start && start + node->bytes_of(chunk) <= end;
      chunks.push_back(chunk);
      if (!covered || access.mode != AccessMode::kOverwrite) reads.push_back(chunk);
    }
  }
  sort_unique(chunks);
  sort_unique(reads);
}

void Pager::acquire(Lock& lock, std::span<const Operand> operands, bool in_order) {
  for (const Operand& operand : operands) {
    if (operand.writes) core_.workers.apply_readers(lock, operand.node);
  }
  if (in_order) record(operands);
  pin_all(lock, operands);
  try {
    fill(lock, operands);
  } catch (...) {
    for (const Operand& operand : operands) --operand.node->pins;
    throw;
  }
  for (const Operand& operand : operands) {
    Node& node = *operand.node;
    core_.frames.residency().touch(node);
    if (std::exchange(node.prefetched, false)) core_.frames.residency().set_wanted(node, false);
    node.writers += operand.writes ? 1 : 0;
    node.consumed = node.consumed && !operand.writes;
    for (const size_t chunk : operand.chunks) {
      node.chunks[chunk].read_ahead = false;
      node.move_state(chunk, ChunkState::kAbsent, ChunkState::kOverwriting);
    }
  }
}

void Pager::commit(Node& node, std::span<const size_t> chunks) {
  ++node.generation;
  for (const size_t chunk : chunks) {
    if (node.chunks[chunk].state == ChunkState::kAbsent) continue;
    node.set_state(chunk, ChunkState::kDirty);
    node.chunks[chunk].sum_of_squares.reset();
  }
}

void Pager::release(const NodeRef& node, std::span<const size_t> chunks, bool writes) {
  --node->pins;
  if (writes) {
    for (const size_t chunk : chunks) {
      node->move_state(chunk, ChunkState::kOverwriting, ChunkState::kAbsent);
    }
    commit(*node, chunks);
    --node->writers;
    if (!node->held()) write_back(*node);
  }
  if (!node->resident()) core_.read_ahead.advance();
  core_.workers.notify();
}

void Pager::end_hold() {
  for (Tenant* tenant : core_.frames.residency().end_hold()) write_back(node_of_tenant(tenant));
  core_.read_ahead.advance();
}

void Pager::write_back(Node& node) {
  if (node.resident() || node.dirty_chunks == 0) return;
  core_.workers.request_all(node.shared_from_this(), Goal::kStored, Priority::kWriteBack);
}

void Pager::provide_for(Lock& lock, Demand demand) {
  const auto paused = core_.read_ahead.pause();
  for (auto last_progress = Clock::now();;) {
    const Demand merged{std::max(demand.largest_tensor_bytes, demand_.largest_tensor_bytes),
                        std::max(demand.operand_bytes, demand_.operand_bytes),
                        std::max(demand.cache_bytes, demand_.cache_bytes), demand_.local_ranks};
    if (merged == demand_) return;
    const Outcome outcome = divide_anew(merged, footprint_);
    if (outcome == Outcome::kDone) return;
    wait_for_room(lock, outcome, last_progress);
  }
}

void Pager::plan_for(Lock& lock, Footprint footprint) {
  const auto paused = core_.read_ahead.pause();
  while (divide_anew(demand_, footprint) == Outcome::kWaitForWorkers) core_.workers.wait(lock);
}

Pager::Outcome Pager::divide_anew(Demand demand, Footprint footprint) {
  const Layout layout = core_.frames.layout_for(demand, footprint);
  if (layout != core_.frames.layout()) {
    const std::vector<Tenant*> displaced = core_.frames.displaced_by(layout);
    for (Tenant* tenant : displaced) {
      if (tenant->resident()) core_.disk_space.claim_displaced(node_of_tenant(tenant));
    }
    const Outcome outcome = vacate(displaced);
    if (outcome != Outcome::kDone) return outcome;
    core_.frames.resize(layout);
  }
  demand_ = demand;
  footprint_ = footprint;
  return Outcome::kDone;
}

void Pager::record(std::span<const Operand> operands) {
  for (const Operand& operand : operands) {
    Node& node = *operand.node;
    const std::vector<size_t>& reads = operand.reads;
    if (reads.empty() && node.role != Role::kGradient) continue;
    const bool is_range = !reads.empty() && reads.back() - reads.front() + 1 == reads.size();
    const bool is_new =
        core_.frames.residency().record(node, is_range ? static_cast<uint32_t>(reads.front()) : 0,
                                        is_range ? static_cast<uint32_t>(reads.back() + 1) : 0);
    if (reads.empty() || !is_new) continue;
    const bool foreseen = node.placed() && std::ranges::all_of(reads, [&](size_t chunk) {
                            return Workers::reached(node, chunk, Goal::kCurrent) ||
                                   node.chunks[chunk].busy || node.chunks[chunk].queued != 0;
                          });
    ++(foreseen ? hits_ : misses_);
  }
  core_.frames.residency().tick();
  core_.frames.residency().look_ahead();
}

// Holds no pin while it waits, so callers cannot block each other.
void Pager::pin_all(Lock& lock, std::span<const Operand> operands) {
  const auto paused = core_.read_ahead.pause();
  std::vector<Node*> nodes;
  for (const Operand& operand : operands) {
    if (operand.node->size_bytes > 0) nodes.push_back(operand.node.get());
  }
  std::ranges::sort(nodes, std::greater(), &Node::size_bytes);

  for (auto last_progress = Clock::now();;) {
    uint64_t total_bytes = 0;
    uint64_t window_bytes = 0;
    for (Node* node : nodes) {
      if (!node->placed()) {
        node->requested = false;
        core_.frames.make_resident_on_use(*node);
      }
      total_bytes += node->room_bytes;
      window_bytes += node->resident() ? 0 : node->room_bytes;
    }
    if (window_bytes > core_.frames.layout().window_bytes) {
      // A wider window may displace the resident operands too. The operator will come again, so
      // the window stays wide.
      provide_for(lock, {.operand_bytes = total_bytes});
      continue;
    }
    Outcome outcome = place_each(nodes);
    if (outcome == Outcome::kNoRoom) outcome = place_together(nodes, window_bytes);
    if (outcome == Outcome::kDone) break;
    wait_for_room(lock, outcome, last_progress);
  }
  for (const Operand& operand : operands) ++operand.node->pins;
}

Pager::Outcome Pager::place_each(std::span<Node* const> nodes) {
  for (Node* node : nodes) ++node->pins;
  Outcome outcome = Outcome::kDone;
  for (Node* node : nodes) {
    if (node->placed()) continue;
    const auto vacancy = core_.frames.residency().find_vacancy(node->room_bytes, Need::kCertain);
    outcome = vacancy ? vacate(vacancy->occupants) : Outcome::kNoRoom;
    if (!vacancy || outcome != Outcome::kDone) break;
    core_.frames.place(*node, vacancy->offset_bytes);
  }
  for (Node* node : nodes) --node->pins;
  return outcome;
}

// For when the operands' own frames split the window: moves them side by side.
Pager::Outcome Pager::place_together(std::span<Node* const> nodes, uint64_t total_bytes) {
  auto vacancy = core_.frames.residency().find_vacancy(total_bytes, Need::kCertain);
  if (!vacancy) return Outcome::kNoRoom;
  std::vector<Node*> moving;
  std::ranges::copy_if(nodes, std::back_inserter(moving), [](Node* n) { return !n->resident(); });
  for (Node* node : moving) {
    if (node->placed()) vacancy->occupants.push_back(node);
  }
  const Outcome outcome = vacate(vacancy->occupants);
  if (outcome != Outcome::kDone) return outcome;
  for (Node* node : moving) {
    core_.frames.place(*node, vacancy->offset_bytes);
    node->requested = false;
    vacancy->offset_bytes += node->room_bytes;
  }
  return Outcome::kDone;
}

// Evicts all of the tenants, or else starts the writes that their eviction must wait for.
Pager::Outcome Pager::vacate(std::span<Tenant* const> tenants) {
  if (std::ranges::any_of(tenants, [](const Tenant* tenant) { return tenant->pins > 0; })) {
    return Outcome::kNoRoom;
  }
  if (std::ranges::all_of(tenants, &Node::idle, node_of_tenant)) {
    for (Tenant* tenant : tenants) core_.frames.evict(node_of_tenant(tenant));
    return Outcome::kDone;
  }
  for (Tenant* tenant : tenants) {
    Node& node = node_of_tenant(tenant);
    if (node.dirty_chunks == 0) continue;
    core_.workers.request_all(node.shared_from_this(), Goal::kStored, Priority::kAwaited);
  }
  return Outcome::kWaitForWorkers;
}

void Pager::wait_for_room(Lock& lock, Outcome outcome, Clock::time_point& last_progress) {
  if (outcome == Outcome::kNoRoom && core_.options.end_a_copy) {
    bool ended = false;
    unlocked(lock, [&] { ended = core_.options.end_a_copy(); });
    if (ended) return;
  }
  if (outcome == Outcome::kWaitForWorkers) {
    last_progress = Clock::now();
  } else if (Clock::now() - last_progress > core_.options.lease_timeout) {
    throw ConfigError(
        "The memory budget is taken up by tensors that other code still holds in memory, such as "
        "an operator that kept its input. Drop those references, or raise `memory`.");
  }
  core_.workers.wait(lock);
}

void Pager::fill(Lock& lock, std::span<const Operand> operands) {
  const auto request = [&] {
    bool complete = true;
    for (const Operand& operand : operands) complete &= request_missing(core_.workers, operand);
    return complete;
  };
  bool complete = request();
  // A lookup needs few chunks of an update. The rest is started now, to free the gradient.
  for (const Operand& operand : operands) {
    if (operand.node->pending && !std::exchange(operand.node->requested, true)) {
      core_.workers.request_all(operand.node, Goal::kCurrent, Priority::kReadAhead);
    }
  }
  core_.read_ahead.advance();
  for (; !complete; complete = request()) {
    core_.workers.wait(lock);
    for (const Operand& operand : operands) operand.node->throw_source_failure();
  }
}

}  // namespace overspill
