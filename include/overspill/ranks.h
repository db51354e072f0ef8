// How the elements of a tensor are divided into one shard for each rank.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace overspill {

// Elements [begin, end) of a tensor, in row-major order.
struct Shard {
  bool operator==(const Shard&) const = default;

  uint64_t begin = 0;
  uint64_t end = 0;
};

// The length of a full shard: an even part, rounded up to a multiple of 16. `ranks` is above 0.
constexpr uint64_t shard_length(uint64_t count, size_t ranks) {
  constexpr uint64_t kMultiple = 64;  // whole blocks of 8-bit state
  const uint64_t share = (count + ranks - 1) / ranks;
  return (share + kMultiple - 1) / kMultiple * kMultiple;
}

// The shards of the last ranks may be short, or empty.
constexpr Shard shard_of(uint64_t count, size_t rank, size_t ranks) {
  const uint64_t length = shard_length(count, ranks);
  return {std::min(rank * length, count), std::min((rank + 1) * length, count)};
}

}  // namespace overspill
