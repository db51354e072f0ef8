#include "engine/disk_space.h"

#include <algorithm>
#include <vector>

#include "base/unlocked.h"
#include "engine/core.h"
#include "overspill/error.h"

namespace overspill {
namespace {

constexpr uint64_t kLeastHeadroomBytes = 4 * kMiB;

// A weight that became resident after it was written out still has blocks on disk.
void drop_blocks(Node& node) {
  const auto in_memory = [](const Chunk& chunk) { return chunk.loaded() && !chunk.busy; };
  if (!node.resident() || !std::ranges::all_of(node.chunks, in_memory)) return;
  for (size_t i = 0; i < node.chunks.size(); ++i) {
    if (std::exchange(node.chunks[i].block, nullptr)) node.set_state(i, ChunkState::kDirty);
  }
  node.count_in(nullptr);
}

}  // namespace

void DiskSpace::expect(Lock& lock, uint64_t new_bytes, uint64_t new_borrowed_bytes, Coming coming) {
  uint64_t total_bytes = core_.tensor_bytes + new_bytes;
  if (coming == Coming::kWeights) {
    total_bytes = std::max(total_bytes, core_.weight_bytes + new_bytes + training_bytes_);
  }
  const uint64_t beside_weights_bytes = total_bytes - core_.weight_bytes;
  const uint64_t disk_bytes = planned_bytes(total_bytes, core_.borrowed_bytes + new_borrowed_bytes);
  const uint64_t beside_bytes = stashes_.peak_bytes + core_.versions.disk_bytes();
  if (disk_bytes > expected_disk_bytes_) {
    unlocked(lock, [&] { core_.drives.reserve(disk_bytes + beside_bytes); });
    expected_disk_bytes_ = std::max(expected_disk_bytes_, disk_bytes);
  }
  if (coming == Coming::kTraining) training_bytes_ = beside_weights_bytes;
}

void DiskSpace::claim(Lock& lock, Node& node) {
  const auto own_bytes = [&] {
    return node.resident() || node.disk_use != nullptr ? 0 : node.room_bytes;
  };
  if (node.role == Role::kWeight || node.role == Role::kState) {
    // A copy of a model must not take training's room, in memory or on disk. The plan has a
    // margin of one tensor, for a weight that replaces another.
    uint64_t ahead_bytes = expected_disk_bytes_;
    if (node.role == Role::kWeight && training_bytes_ > 0) {
      const uint64_t total_bytes = core_.weight_bytes + node.room_bytes + training_bytes_;
      const uint64_t margin_bytes = round_up(core_.pager.largest_tensor_bytes(), kIoAlignment);
      ahead_bytes = std::max(
          ahead_bytes,
          planned_bytes(total_bytes - std::min(total_bytes, margin_bytes), core_.borrowed_bytes));
    }
    reserve(lock, [&] {
      const uint64_t height_bytes =
          own_bytes() == 0 ? 0 : lasting_.bytes + gradients_.peak_bytes + own_bytes();
      return std::max(ahead_bytes, height_bytes) + stashes_.peak_bytes +
             core_.versions.disk_bytes();
    });
  } else if (own_bytes() > 0) {
    reserve(lock, [&] { return needed_bytes() + own_bytes(); }, &node);
  }
  if (own_bytes() > 0) node.count_in(&use_of(node.role));
}

void DiskSpace::claim_for_write(Lock& lock, Node& node) {
  if (node.role == Role::kGradient || (node.source && node.disk_use == nullptr)) claim(lock, node);
  core_.expect_writes(node);
}

void DiskSpace::claim_displaced(Node& node) {
  if (node.disk_use != nullptr || node.borrowed || node.abandoned()) return;
  grow_to(needed_bytes() + node.room_bytes);
  node.count_in(&use_of(node.role));
}

void DiskSpace::reserve_for_stash(Lock& lock, uint64_t size_bytes) {
  reserve(lock, [&] {
    const uint64_t stash_bytes = stashes_.bytes + round_up(size_bytes, kIoAlignment);
    return stash_bytes <= stashes_.peak_bytes
               ? needed_bytes() + stash_bytes - stashes_.bytes
               : promised_bytes() + stash_bytes - stashes_.peak_bytes;
  });
}

uint64_t DiskSpace::promised_bytes() const {
  return std::max(expected_disk_bytes_, lasting_.bytes + gradients_.peak_bytes) +
         stashes_.peak_bytes + core_.versions.disk_bytes();
}

uint64_t DiskSpace::needed_bytes() const {
  return lasting_.bytes + gradients_.bytes + stashes_.bytes + core_.versions.disk_bytes();
}

uint64_t DiskSpace::planned_bytes(uint64_t total_bytes, uint64_t borrowed_bytes) const {
  return disk_bytes_for(total_bytes, core_.frames.layout(), core_.pager.largest_tensor_bytes(),
                        borrowed_bytes);
}

template <typename Total>
void DiskSpace::reserve(Lock& lock, const Total& total_bytes, Node* newcomer) {
  try {
    return grow_to(total_bytes());
  } catch (const StorageError&) {
    free_what_is_stale(lock);
  }
  // Freeing stale gradients may have made room in memory too.
  if (newcomer != nullptr && !newcomer->placed() && newcomer->role == Role::kGradient &&
      newcomer->disk_use == nullptr) {
    core_.frames.make_resident(*newcomer);
  }
  grow_to(total_bytes());
}

// The headroom spares the next tensors a system call, and the file many small extents.
void DiskSpace::grow_to(uint64_t total_bytes) {
  if (total_bytes <= core_.drives.capacity_bytes()) return;
  const uint64_t headroom_bytes = std::max(kLeastHeadroomBytes, total_bytes / 32);
  try {
    core_.drives.reserve(total_bytes + headroom_bytes, headroom_bytes);
  } catch (const StorageError&) {
    core_.drives.reserve(total_bytes);
  }
}

// Frees the gradients that only a pending update still needs, and the blocks of resident tensors.
void DiskSpace::free_what_is_stale(Lock& lock) {
  std::vector<NodeRef> weights;
  std::vector<NodeRef> in_both;
  for (Node* node : core_.nodes) {
    if (node->pending && node->pending->gradient->orphaned)
      weights.push_back(node->pending->outputs.front());
    if (node->resident() && node->disk_use != nullptr) in_both.push_back(node->shared_from_this());
  }
  core_.workers.apply_all(lock, weights);
  for (const NodeRef& node : in_both) core_.workers.reach_all(lock, node, Goal::kCurrent);
  while (core_.workers.pending_tasks() > 0) core_.workers.wait(lock);
  for (const NodeRef& node : in_both) drop_blocks(*node);
}

DiskUse& DiskSpace::use_of(Role role) {
  if (role == Role::kGradient) return gradients_;
  return role == Role::kStashed ? stashes_ : lasting_;
}

}  // namespace overspill
