// Decides where in the arena each extent lies. The arena is [resident | window | free | staging].
// It moves no data and never waits. Not thread-safe.
#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "store/arena.h"
#include "store/budget.h"
#include "store/extent.h"
#include "store/range_allocator.h"

namespace overspill {

// A stretch of the window, and the extents that must leave it.
struct Room {
  uint64_t offset_bytes;
  std::vector<Extent*> occupants;
};

class Frames {
 public:
  // `keeps_pages` is for an arena that a device reads: see Arena.
  explicit Frames(uint64_t budget_bytes, Demand demand = {}, bool keeps_pages = false);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] std::span<std::byte> span() const { return {arena_.at(0), budget_bytes_}; }

  // First come, first served, and a resident is never displaced by another. Training creates
  // weights, then gradients, then optimizer state, which is also their order of merit.
  bool make_resident(Extent& extent);

  // The stretch that is cheapest to clear, if pins leave one. `now` is the caller's clock.
  enum class Need : uint8_t {
    kCertain,
    kGuess,  // displaces only what is idle and not wanted
  };
  [[nodiscard]] std::optional<Room> find_room(uint64_t size_bytes, Need need, uint64_t now) const;

  void place(Extent& extent, uint64_t offset_bytes);  // in a room that has been cleared
  void evict(Extent& extent);                         // idle, or about to die

  // Before resize, evict all that displaced_by names.
  [[nodiscard]] Layout layout_for(Demand demand, Footprint footprint = {}) const;
  [[nodiscard]] std::vector<Extent*> displaced_by(const Layout& layout) const;
  void resize(const Layout& layout);

  // Buffers of kMaxChunkBytes.
  [[nodiscard]] size_t free_staging() const { return staging_.size(); }
  std::byte* take_staging();
  void give_back_staging(std::byte* buffer);

  [[nodiscard]] uint64_t resident_bytes() const { return resident_space_.used_bytes(); }
  [[nodiscard]] uint64_t peak_bytes() const { return peak_bytes_; }
  [[nodiscard]] uint64_t wasted_read_bytes() const { return wasted_read_bytes_; }

 private:
  [[nodiscard]] size_t staging_index(const std::byte* buffer) const;
  void shelve_staging(size_t index);
  void note_peak();

  uint64_t budget_bytes_;
  Layout layout_;
  Arena arena_;
  RangeAllocator resident_space_;
  std::map<uint64_t, Extent*> by_offset_;
  std::vector<std::byte*> staging_;  // the free buffers
  std::bitset<kMaxStagingBytes / kMaxChunkBytes> staging_taken_;
  decltype(staging_taken_) staging_touched_;  // those that have pages
  uint64_t frame_bytes_ = 0;
  uint64_t peak_bytes_ = 0;
  uint64_t wasted_read_bytes_ = 0;
};

}  // namespace overspill
