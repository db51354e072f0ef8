// Brings in the tensors that are expected next, and so starts the updates that they are owed.
// Every method is called with the engine's lock held, and none waits.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "engine/node.h"
#include "engine/stash_order.h"
#include "engine/use_order.h"
#include "engine/workers.h"
#include "store/frames.h"

namespace overspill {

// A gradient's key is its weight's with this bit set.
inline constexpr uint64_t kGradientKeyBit = uint64_t{1} << 63;

class ReadAhead {
 public:
  ReadAhead(Frames& frames, Workers& workers) : frames_(frames), workers_(workers) {}

  // A node stands for its key until it is removed or another takes its place.
  void add(Node& node);
  void remove(const Node& node);

  StashOrder& stashes() { return stashes_; }

  // Moves the clock on, and protects the frames of the uses that are now expected.
  void record(const std::vector<Use>& uses);
  [[nodiscard]] uint64_t now() const { return now_; }

  void advance();

  // While one of these lives, a caller is waiting for room, and guesses must not take it.
  class Pause {
   public:
    explicit Pause(ReadAhead& owner) : owner_(owner) { ++owner_.pauses_; }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() { --owner_.pauses_; }

   private:
    ReadAhead& owner_;
  };

 private:
  [[nodiscard]] Node* worth_reading(const Use& use) const;
  bool give_frame(Node& node);
  void advance_stashes();

  Frames& frames_;
  Workers& workers_;
  UseOrder order_;
  StashOrder stashes_;
  std::vector<Node*> expected_pieces_;
  std::unordered_map<uint64_t, Node*> by_key_;
  uint64_t now_ = 1;
  size_t horizon_ = 0;  // how many expected uses fit in the window
  size_t pauses_ = 0;
};

}  // namespace overspill
