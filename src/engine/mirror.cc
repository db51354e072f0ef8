#include "overspill/mirror.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/unlocked.h"
#include "engine/core.h"
#include "overspill/error.h"

namespace overspill {
namespace {

constexpr uint64_t kPieceBytes = 2 * kMiB;

}  // namespace

Mirror::Mirror(Engine engine, TensorRef tensor) : Mirror(std::move(engine), tensor->size_bytes()) {
  tensor_ = std::move(tensor);
}

Mirror::Mirror(Engine engine, uint64_t size_bytes)
    : engine_(std::move(engine)), size_bytes_(size_bytes) {
  Core& core = *engine_.core_;
  Lock lock = core.enter();
  if (!core.mirror_file) {
    std::unique_ptr<IoQueue> queue;
    unlocked(lock, [&] { queue = core.new_queue(); });  // making a queue may warn
    if (!core.mirror_file) {
      core.mirror_file = std::make_unique<MirrorFile>(core.options.paths.front(), std::move(queue));
    }
  }
  lock.unlock();
  data_ = core.mirror_file->map(size_bytes_);
}

Mirror::~Mirror() {
  if (!engine_.core_->forked()) engine_.core_->mirror_file->unmap(data_);
}

void Mirror::fill() {
  Core& core = *engine_.core_;
  Lock engine_lock = core.enter();
  const uint64_t generation = engine_.node_of(tensor_)->generation;
  engine_lock.unlock();
  Lock lock(mutex_);
  if (generation_ == generation) return;

  lock.unlock();  // a signal handler may run during the wait, and use this mapping
  const auto lease = engine_.lease(tensor_, AccessMode::kRead);
  copy_in({lease->data(), size_bytes()}, 0, generation);
}

void Mirror::fill(std::span<std::byte> values, uint64_t offset_bytes) {
  engine_.core_->enter();
  const uint64_t end_bytes = offset_bytes + values.size();
  const bool ends_well =
      end_bytes == size_bytes_ || (end_bytes < size_bytes_ && end_bytes % kPieceBytes == 0);
  if (!ends_well || offset_bytes % kPieceBytes != 0) {
    throw Error("The values are not of the mirror's size.");
  }
  copy_in(values, offset_bytes, 0);
}

void Mirror::copy_in(std::span<std::byte> values, uint64_t offset_bytes, uint64_t generation) {
  Core& core = *engine_.core_;
  const std::scoped_lock lock(mutex_);
  generation_.reset();
  core.mirror_file->write(data_, offset_bytes, values);
  core.traffic.bytes_written += values.size();
  checksums_.resize(offset_bytes / kPieceBytes);
  for (uint64_t at = 0; at < values.size(); at += kPieceBytes) {
    checksums_.push_back(checksum(values.subspan(at, std::min(kPieceBytes, values.size() - at))));
  }
  if (offset_bytes + values.size() == size_bytes_) generation_ = generation;
}

bool Mirror::changed() const {
  Core& core = *engine_.core_;
  core.enter();
  const std::scoped_lock lock(mutex_);
  if (!generation_) return false;
  const Arena buffer(kPieceBytes);
  for (size_t i = 0; i < checksums_.size(); ++i) {
    const std::span piece(buffer.at(0), std::min(kPieceBytes, size_bytes() - i * kPieceBytes));
    core.mirror_file->read(data_, i * kPieceBytes, piece);
    core.traffic.bytes_read += piece.size();
    if (checksum(piece) != checksums_[i]) return true;
  }
  return false;
}

}  // namespace overspill
