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
    : engine_(std::move(engine)), size_bytes_(data.size()), checksum_(checksum(data)) {
  Core& core = *engine_.core_;
  Lock lock = core.enter();
  const uint64_t piece_bytes =
      std::clamp(round_down(core.frames.layout().window_bytes / kPiecesInWindow, kIoAlignment),
                 kIoAlignment, kMostPieceBytes);
  // Found here, a full disk is this caller's error; found by a worker, it would stick.
  const uint64_t disk_bytes = core.expected_disk_bytes + core.stash_bytes +
                              core.versions.disk_bytes() + round_up(data.size(), kIoAlignment);
  lock.unlock();
  core.drives.reserve(disk_bytes);

  for (uint64_t at = 0; at < data.size(); at += piece_bytes) {
    const auto part = data.subspan(at, std::min(piece_bytes, data.size() - at));
    pieces_.push_back(create_tensor(engine_.core_, DType::kByte, part.size(), Role::kStashed));
    const auto held = engine_.lease(pieces_.back(), AccessMode::kOverwrite);
    std::memcpy(held->data(), part.data(), part.size());
    held->commit();
  }
}

bool Stash::holds(std::span<const std::byte> data) const {
  return data.size() == size_bytes_ && checksum(data) == checksum_;
}

void Stash::read(std::span<std::byte> target) {
  if (target.size() != size_bytes_) {
    throw Error(fmt::format("A stash of {} bytes cannot be read into {} bytes.", size_bytes_,
                            target.size()));
  }
  if (pieces_.empty()) return;
  Lock lock = engine_.core_->enter();
  engine_.core_->read_ahead.stashes().begin_reading(*engine_.node_of(pieces_.back()));
  lock.unlock();
  for (const TensorRef& piece : pieces_ | std::views::reverse) {
    const auto part = target.last(piece->size_bytes());
    std::memcpy(part.data(), engine_.lease(piece, AccessMode::kRead)->data(), part.size());
    target = target.first(target.size() - part.size());
  }
}

}  // namespace overspill
