// Gives extents their frames in the arena, where Residency says, and lends out staging buffers. The
// arena is [resident | window | free | staging]. Frames moves no data and never waits. The
// engine's lock guards every field.
#pragma once

#include <bitset>
#include <cstdint>
#include <span>
#include <vector>

#include "store/arena.h"
#include "store/budget.h"
#include "store/extent.h"
#include "store/residency.h"

namespace overspill {

class Frames {
 public:
  // `keeps_pages` is for an arena that a device reads: see Arena.
  Frames(uint64_t budget_bytes, Demand demand, bool keeps_pages, const Policy& policy);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] std::span<std::byte> span() const { return {arena_.at(0), budget_bytes_}; }
  // Every tenant is an Extent. Change placements only through the methods below.
  Residency& residency() { return residency_; }

  // See Residency. First come, first served suits training, which creates weights, gradients and
  // optimizer state in the order in which they gain from resident memory.
  bool make_resident(Extent& extent);
  bool make_resident_on_use(Extent& extent);
  void mark_trained(Extent& weight);
  bool admit_guess(Extent& extent);  // evicts only idle extents
  void place(Extent& extent, uint64_t offset_bytes);
  void evict(Extent& extent);  // the extent is idle, or about to die

  // Before resize(), evict all that displaced_by() names.
  [[nodiscard]] Layout layout_for(Demand demand, Footprint footprint) const;
  [[nodiscard]] std::vector<Tenant*> displaced_by(const Layout& layout) const;
  void resize(const Layout& layout);

  // Staging buffers, of kMaxChunkBytes each.
  [[nodiscard]] size_t free_staging() const { return staging_.size(); }
  std::byte* take_staging();
  void give_back_staging(std::byte* buffer);

  [[nodiscard]] uint64_t peak_bytes() const { return peak_bytes_; }
  [[nodiscard]] uint64_t wasted_read_bytes() const { return wasted_read_bytes_; }

 private:
  bool give_frame(Extent& extent);
  [[nodiscard]] size_t staging_index(const std::byte* buffer) const;
  void shelve_staging(size_t index);
  void note_peak();

  uint64_t budget_bytes_;
  Layout layout_;
  Arena arena_;
  Residency residency_;
  std::vector<std::byte*> staging_;  // the free buffers
  std::bitset<kMaxStagingBytes / kMaxChunkBytes> staging_taken_;
  decltype(staging_taken_) staging_touched_;  // the buffers that have pages
  uint64_t peak_bytes_ = 0;
  uint64_t wasted_read_bytes_ = 0;
};

}  // namespace overspill
