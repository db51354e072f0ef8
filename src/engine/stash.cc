#include "overspill/stash.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <ranges>

#include "engine/core.h"
#include "io/failure.h"
#include "overspill/error.h"

namespace overspill {
namespace {

constexpr uint64_t kMostPieceBytes = 4 * kMiB;
constexpr uint64_t kPiecesInWindow = 8;

}  // namespace

Stash::Stash(Engine engine, std::span<const std::byte> data, uint64_t rank)
    : engine_(std::move(engine)), size_bytes_(data.size()) {
  try {
    make_pieces(kMostPieceBytes, rank);
  } catch (const NoSpace& error) {
    Core& core = *engine_.core_;
    if (!core.options.spare_memory_bytes || core.options.spare_memory_bytes() < size_bytes_) throw;
    pieces_.clear();
    in_memory_.assign(data.begin(), data.end());
    if (!core.stash_in_memory_reported.exchange(true) && core.options.warn) {
      core.options.warn(
          fmt::format("Activations stay in RAM while the drive is full. {}", error.what()));
    }
  }
  for (const TensorRef& piece : pieces_) {
    const auto held = engine_.lease(piece, AccessMode::kOverwrite);
    std::memcpy(held->data(), data.data(), piece->size_bytes());
    held->commit();
    data = data.subspan(piece->size_bytes());
  }
}

Stash::Stash(Engine engine, uint64_t size_bytes, uint64_t most_piece_bytes, uint64_t rank)
    : engine_(std::move(engine)), size_bytes_(size_bytes) {
  make_pieces(most_piece_bytes, rank);
}

void Stash::make_pieces(uint64_t most_piece_bytes, uint64_t rank) {
  Core& core = *engine_.core_;
  Lock lock = core.enter();
  const uint64_t share_bytes =
      std::min(core.frames.layout().window_bytes / kPiecesInWindow, most_piece_bytes);
  const uint64_t piece_bytes = std::max(round_down(share_bytes, kIoAlignment), kIoAlignment);
  if (rank == 0 || !core.can_keep_stash(size_bytes_)) {
    core.disk_space.reserve_for_stash(lock, size_bytes_);
  }
  lock.unlock();

  for (uint64_t at = 0; at < size_bytes_; at += piece_bytes) {
    pieces_.push_back(create_piece(engine_.core_, std::min(piece_bytes, size_bytes_ - at), rank));
  }
}

void Stash::begin_reading() {
  if (pieces_.empty()) return;
  const Lock lock = engine_.core_->enter();
  engine_.core_->frames.residency().begin_reading_stash(*engine_.node_of(pieces_.back()));
}

void Stash::read(std::span<std::byte> target) {
  if (target.size() != size_bytes_) {
    throw Error(fmt::format("A stash of {} bytes cannot be read into {} bytes.", size_bytes_,
                            target.size()));
  }
  std::ranges::copy(in_memory_, target.begin());
  begin_reading();
  for (const TensorRef& piece : pieces_ | std::views::reverse) {
    const auto part = target.last(piece->size_bytes());
    std::memcpy(part.data(), engine_.lease(piece, AccessMode::kRead)->data(), part.size());
    target = target.first(target.size() - part.size());
  }
}

}  // namespace overspill
