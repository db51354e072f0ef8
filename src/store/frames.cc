#include "store/frames.h"

#include <algorithm>

namespace overspill {
namespace {

Extent& extent_of(Tenant* tenant) { return static_cast<Extent&>(*tenant); }

}  // namespace

// Staging buffers lie past the budget in the address space, so a new layout never moves them.
Frames::Frames(uint64_t budget_bytes, Demand demand, bool keeps_pages, const Policy& policy)
    : budget_bytes_(round_down(budget_bytes, kIoAlignment)),
      layout_(divide_budget(budget_bytes, demand)),
      arena_(budget_bytes + kMaxStagingBytes, keeps_pages),
      residency_(policy) {
  resize(layout_);
}

bool Frames::make_resident(Extent& extent) {
  residency_.make_resident(extent);
  return give_frame(extent);
}

bool Frames::make_resident_on_use(Extent& extent) {
  residency_.make_resident_on_use(extent);
  return give_frame(extent);
}

// A small tensor can linger in the window for good, and only an absent one becomes resident.
void Frames::mark_trained(Extent& weight) {
  const bool is_new = residency_.mark_trained(weight);
  if (is_new && layout_.adapter_bytes > 0 && !weight.resident() && weight.idle()) evict(weight);
}

// A policy may count a dirty frame as cheap. That frame's write-back is queued already, and the
// guess is tried again when the write ends.
bool Frames::admit_guess(Extent& extent) {
  if (make_resident_on_use(extent)) return true;
  const auto vacancy = residency_.find_vacancy(extent.room_bytes, Need::kCheap);
  if (!vacancy || !std::ranges::all_of(vacancy->occupants, &Extent::idle, extent_of)) return false;
  for (Tenant* occupant : vacancy->occupants) evict(extent_of(occupant));
  place(extent, vacancy->offset_bytes);
  return true;
}

void Frames::place(Extent& extent, uint64_t offset_bytes) {
  residency_.place(extent, offset_bytes);
  give_frame(extent);
}

// Returns false if the extent has found no place.
bool Frames::give_frame(Extent& extent) {
  if (!extent.placed()) return false;
  extent.frame = arena_.at(extent.offset_bytes());
  note_peak();
  return true;
}

void Frames::evict(Extent& extent) {
  if (!extent.placed()) return;
  residency_.evict(extent);
  extent.frame = nullptr;
  for (size_t i = 0; i < extent.chunks.size(); ++i) {
    Chunk& chunk = extent.chunks[i];
    if (chunk.read_ahead) wasted_read_bytes_ += extent.bytes_of(i);
    chunk.read_ahead = false;
    extent.set_state(i, ChunkState::kAbsent);
  }
}

Layout Frames::layout_for(Demand demand, Footprint footprint) const {
  return divide_budget(budget_bytes_, demand, footprint);
}

std::vector<Tenant*> Frames::displaced_by(const Layout& layout) const {
  return residency_.displaced_by(layout.areas());
}

void Frames::resize(const Layout& layout) {
  layout_ = layout;
  residency_.resize(layout.areas());
  arena_.release(layout.resident_bytes + layout.window_bytes, budget_bytes_);
  staging_.clear();
  for (size_t index = staging_taken_.size(); index-- > 0;) {
    if (!staging_taken_[index]) shelve_staging(index);
  }
}

std::byte* Frames::take_staging() {
  std::byte* buffer = staging_.back();
  staging_.pop_back();
  staging_taken_.set(staging_index(buffer));
  staging_touched_ |= staging_taken_;
  note_peak();
  return buffer;
}

void Frames::give_back_staging(std::byte* buffer) {
  staging_taken_.reset(staging_index(buffer));
  shelve_staging(staging_index(buffer));
}

size_t Frames::staging_index(const std::byte* buffer) const {
  return (buffer - arena_.at(budget_bytes_)) / kMaxChunkBytes;
}

// The layout may have shrunk while the buffer was out.
void Frames::shelve_staging(size_t index) {
  const uint64_t offset_bytes = budget_bytes_ + index * kMaxChunkBytes;
  if (index * kMaxChunkBytes < layout_.staging_bytes) {
    staging_.push_back(arena_.at(offset_bytes));
  } else if (staging_touched_[index]) {
    staging_touched_.reset(index);
    arena_.release(offset_bytes, offset_bytes + kMaxChunkBytes);
  }
}

void Frames::note_peak() {
  const uint64_t staging_bytes = staging_taken_.count() * kMaxChunkBytes;
  peak_bytes_ = std::max(peak_bytes_, residency_.placed_bytes() + staging_bytes);
}

}  // namespace overspill
