#include "overspill/stash.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <ranges>

#include "base/checksum.h"
#include "engine/core.h"
#include "overspill/error.h"

namespace overspill {
namespace {

constexpr uint64_t kMostPieceBytes = 4 * kMiB;
constexpr uint64_t kPiecesInWindow = 8;

}  // namespace

Stash::Stash(Engine engine, std::span<const std::byte> data)
    : Stash(std::move(engine), data.size(), kMostPieceBytes) {
  checksum_ = checksum(data);
  for (const TensorRef& piece : pieces_) {
    const auto held = engine_.lease(piece, AccessMode::kOverwrite);
    std::memcpy(held->data(), data.data(), piece->size_bytes());
    held->commit();
    data = data.subspan(piece->size_bytes());
  }
}

Stash::Stash(Engine engine, uint64_t size_bytes, uint64_t most_piece_bytes)
    : engine_(std::move(engine)), size_bytes_(size_bytes) {
  Core& core = *engine_.core_;
  Lock lock = core.enter();
  const uint64_t share_bytes =
      std::min(core.frames.layout().window_bytes / kPiecesInWindow, most_piece_bytes);
  const uint64_t piece_bytes = std::max(round_down(share_bytes, kIoAlignment), kIoAlignment);
  // Found here, a full disk is this caller's error; found by a worker, it would stick.
  const uint64_t disk_bytes = core.expected_disk_bytes + core.stash_bytes +
                              core.versions.disk_bytes() + round_up(size_bytes, kIoAlignment);
  lock.unlock();
  core.drives.reserve(disk_bytes);

  for (uint64_t at = 0; at < size_bytes; at += piece_bytes) {
    pieces_.push_back(create_tensor(engine_.core_, DType::kByte,
                                    std::min(piece_bytes, size_bytes - at), Role::kStashed));
  }
}

void Stash::begin_reading() {
  if (pieces_.empty()) return;
  const Lock lock = engine_.core_->enter();
  engine_.core_->read_ahead.stashes().begin_reading(*engine_.node_of(pieces_.back()));
}

bool Stash::holds(std::span<const std::byte> data) const {
  return data.size() == size_bytes_ && checksum(data) == checksum_;
}

void Stash::read(std::span<std::byte> target) {
  if (target.size() != size_bytes_) {
    throw Error(fmt::format("A stash of {} bytes cannot be read into {} bytes.", size_bytes_,
                            target.size()));
  }
  begin_reading();
  for (const TensorRef& piece : pieces_ | std::views::reverse) {
    const auto part = target.last(piece->size_bytes());
    std::memcpy(part.data(), engine_.lease(piece, AccessMode::kRead)->data(), part.size());
    target = target.first(target.size() - part.size());
  }
}

}  // namespace overspill
