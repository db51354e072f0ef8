#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace overspill {

// Hands out ranges of [0, capacity) by best fit, in logarithmic time. Not thread-safe.
class RangeAllocator {
 public:
  [[nodiscard]] uint64_t capacity_bytes() const { return capacity_bytes_; }
  [[nodiscard]] uint64_t used_bytes() const { return used_bytes_; }
  [[nodiscard]] uint64_t largest_gap_bytes() const;

  // `size_bytes` is above zero.
  std::optional<uint64_t> allocate(uint64_t size_bytes);
  void release(uint64_t offset, uint64_t size_bytes);

  // Nothing may be allocated past the new capacity.
  void resize(uint64_t capacity_bytes);

 private:
  void add_gap(uint64_t offset, uint64_t size_bytes);
  void remove_gap(uint64_t offset, uint64_t size_bytes);

  uint64_t capacity_bytes_ = 0;
  uint64_t used_bytes_ = 0;
  std::map<uint64_t, uint64_t> size_by_offset_;
  std::set<std::pair<uint64_t, uint64_t>> by_size_;  // (size, offset)
};

}  // namespace overspill
