// Counts the disk space that tensors need, and reserves the space before a worker writes. A full
// drive then fails the call that asks for more, and harms nothing.
// Every method is called with the engine's lock held; one that takes the Lock may wait.
#pragma once

#include <cstdint>

#include "engine/node.h"

namespace overspill {

class DiskSpace {
 public:
  explicit DiskSpace(Core& core) : core_(core) {}

  // Reserves `new_bytes` beside the tensors that exist.
  enum class Coming : uint8_t {
    kWeights,
    kTraining,  // gradients and optimizer state, whose space later weights must not take
    kBoth,
  };
  void expect(Lock& lock, uint64_t new_bytes, uint64_t new_borrowed_bytes, Coming coming);

  // Each of these throws StorageError, and changes no value, if the drives have no room.
  // For a new tensor, or a gradient that is about to be written. A resident one needs no space.
  void claim(Lock& lock, Node& node);
  // Before any write. A weight that has a source claims its space only now.
  void claim_for_write(Lock& lock, Node& node);
  // For a tensor that is about to leave resident memory.
  void claim_displaced(Node& node);
  // For the pieces of a spilled activation, before they are made.
  void reserve_for_stash(Lock& lock, uint64_t size_bytes);

  // Includes training's peak, which copies of a model and snapshots must leave free.
  [[nodiscard]] uint64_t promised_bytes() const;

 private:
  [[nodiscard]] uint64_t needed_bytes() const;  // at this moment
  [[nodiscard]] uint64_t planned_bytes(uint64_t total_bytes, uint64_t borrowed_bytes) const;
  template <typename Total>
  void reserve(Lock& lock, const Total& total_bytes, Node* newcomer = nullptr);
  void grow_to(uint64_t total_bytes);
  void free_what_is_stale(Lock& lock);
  DiskUse& use_of(Role role);

  Core& core_;
  DiskUse lasting_;  // weights and optimizer state
  DiskUse gradients_;
  DiskUse stashes_;
  uint64_t expected_disk_bytes_ = 0;
  uint64_t training_bytes_ = 0;  // all that is expected beside the weights
};

}  // namespace overspill
