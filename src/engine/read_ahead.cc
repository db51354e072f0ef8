#include "engine/read_ahead.h"

#include <algorithm>

#include "engine/core.h"

namespace overspill {

void ReadAhead::advance() {
  if (pauses_ > 0) return;
  for (Tenant* tenant : core_.frames.residency().expected_pieces()) {
    Node& piece = static_cast<Node&>(*tenant);
    if (piece.placed()) continue;
    if (!core_.frames.admit_guess(piece)) break;
    core_.workers.request_all(piece.shared_from_this(), Goal::kCurrent, Priority::kReadAhead);
  }
  core_.frames.residency().visit_expected(
      [this](Tenant& tenant, const Use& use) { return fetch(static_cast<Node&>(tenant), use); });
}

// Returns false if there is no room.
bool ReadAhead::fetch(Node& node, const Use& use) {
  if ((node.requested && node.placed()) || node.source_failure) return true;
  if (node.role == Role::kGradient && node.generation == 0) return true;  // not written yet

  // An update reads every chunk anyway, and an unfinished gradient is about to be added to.
  const size_t count = node.chunks.size();
  const bool whole = node.pending || node.role == Role::kGradient;
  const size_t end = whole ? count : std::min<size_t>(use.end_chunk, count);
  const size_t first = whole ? 0 : std::min<size_t>(use.first_chunk, end);
  if (first == end) return true;
  if (!node.placed() && !core_.frames.admit_guess(node)) return false;
  core_.workers.request(node.shared_from_this(), chunk_range(first, end), Goal::kCurrent,
                        Priority::kReadAhead);
  node.requested = end - first == count;
  return true;
}

}  // namespace overspill
