#include "store/range_allocator.h"

#include <iterator>
#include <new>

namespace overspill {

std::optional<uint64_t> RangeAllocator::allocate(uint64_t size_bytes) {
  const auto best = by_size_.lower_bound({size_bytes, 0});
  if (best == by_size_.end()) return std::nullopt;
  const auto [gap_bytes, offset] = *best;
  remove_gap(offset, gap_bytes);
  add_gap(offset + size_bytes, gap_bytes - size_bytes);
  used_bytes_ += size_bytes;
  return offset;
}

void RangeAllocator::release(uint64_t offset, uint64_t size_bytes) {
  used_bytes_ -= size_bytes;
  try {
    add_gap(offset, size_bytes);
  } catch (const std::bad_alloc&) {  // destructors call this, so the range is given up
    used_bytes_ += size_bytes;
  }
}

uint64_t RangeAllocator::largest_gap_bytes() const {
  return by_size_.empty() ? 0 : by_size_.rbegin()->first;
}

void RangeAllocator::resize(uint64_t capacity_bytes) {
  if (capacity_bytes >= capacity_bytes_) {
    add_gap(capacity_bytes_, capacity_bytes - capacity_bytes_);
  } else {
    const auto [offset, gap_bytes] = *size_by_offset_.rbegin();
    remove_gap(offset, gap_bytes);
    add_gap(offset, capacity_bytes - offset);
  }
  capacity_bytes_ = capacity_bytes;
}

// Joins the gap with its neighbours.
void RangeAllocator::add_gap(uint64_t offset, uint64_t size_bytes) {
  if (size_bytes == 0) return;
  if (const auto next = size_by_offset_.find(offset + size_bytes); next != size_by_offset_.end()) {
    size_bytes += next->second;
    remove_gap(next->first, next->second);
  }
  if (const auto next = size_by_offset_.lower_bound(offset); next != size_by_offset_.begin()) {
    const auto [previous_offset, previous_bytes] = *std::prev(next);
    if (previous_offset + previous_bytes == offset) {
      remove_gap(previous_offset, previous_bytes);
      offset = previous_offset;
      size_bytes += previous_bytes;
    }
  }
  size_by_offset_.emplace(offset, size_bytes);
  by_size_.emplace(size_bytes, offset);
}

void RangeAllocator::remove_gap(uint64_t offset, uint64_t size_bytes) {
  size_by_offset_.erase(offset);
  by_size_.erase({size_bytes, offset});
}

}  // namespace overspill
