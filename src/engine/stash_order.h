// Guesses which stashed pieces are read next: a backward pass takes them in about the reverse of
// the order that they were made in. Guarded by the engine's lock.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "engine/node.h"

namespace overspill {

class StashOrder {
 public:
  // Keys rise in the order of making. Making a piece ends the guessing until the next read.
  void add(Node& piece);
  void remove(const Node& piece);

  // A stash is about to be read, from this piece down.
  void begin_reading(const Node& last_piece);
  void mark_read(const Node& piece) { unread_.erase(piece.key); }

  // The next pieces, up to this size in all.
  [[nodiscard]] std::vector<Node*> expected(uint64_t limit_bytes) const;

 private:
  std::map<uint64_t, Node*> all_;
  std::map<uint64_t, Node*> unread_;
  std::deque<uint64_t> recent_keys_;
};

}  // namespace overspill
