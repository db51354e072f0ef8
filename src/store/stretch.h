// Finds where a new range would displace the least.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace overspill {

struct Occupant {
  uint64_t offset_bytes;
  uint64_t size_bytes;
  std::optional<double> cost;  // of displacing it; none if that is ruled out
};

// The start of the cheapest stretch of `size_bytes` in [begin, end), if there is one. `describe`
// gives the Occupant of each item from `first` to `past`, which are in the order of their offsets.
template <typename Iterator, typename Describe>
std::optional<uint64_t> cheapest_stretch(Iterator first, Iterator past, const Describe& describe,
                                         uint64_t begin, uint64_t end, uint64_t size_bytes) {
  // A stretch starts at `begin` or at the end of an occupant. [first, last) slides over those that
  // each such stretch overlaps.
  Iterator last = first;
  double cost = 0;
  double least_cost = 0;
  size_t immovable = 0;
  std::optional<uint64_t> best;
  for (uint64_t start = begin; start + size_bytes <= end; ++first) {
    for (; last != past; ++last) {
      const Occupant added = describe(*last);
      if (added.offset_bytes >= start + size_bytes) break;
      cost += added.cost.value_or(0);
      immovable += added.cost ? 0 : 1;
    }
    if (first == last) return start;
    if (immovable == 0 && (!best || cost < least_cost)) {
      best = start;
      least_cost = cost;
    }
    const Occupant removed = describe(*first);
    cost -= removed.cost.value_or(0);
    immovable -= removed.cost ? 0 : 1;
    start = removed.offset_bytes + removed.size_bytes;
  }
  return best;
}

}  // namespace overspill
