// Tensor, Lease and Version: what callers hold.
#include <algorithm>
#include <cstdlib>
#include <new>

#include "engine/core.h"
#include "overspill/engine.h"

namespace overspill {
namespace {

// A forked child must not run a destructor that touches the engine's state.
template <typename T>
void leak(T& owner) {
  [[maybe_unused]] const auto* kept = new (std::nothrow) T(std::move(owner));
}

}  // namespace

Tensor::Tensor(std::shared_ptr<Core> core, std::shared_ptr<Node> node)
    : core_(std::move(core)), node_(std::move(node)) {}

Tensor::~Tensor() {
  if (core_->forked()) {
    leak(node_);
    return;
  }
  const std::scoped_lock lock(core_->mutex);
  node_->orphaned = true;
  core_->remove(*node_);
  if (const auto update = node_->owed;
      update && std::ranges::all_of(update->outputs, &Node::orphaned)) {
    update->retire();
  }
  node_.reset();
  core_->workers.notify();
}

DType Tensor::type() const { return node_->type; }
uint64_t Tensor::size_bytes() const { return node_->size_bytes; }
uint64_t Tensor::chunk_bytes() const { return node_->chunk_bytes; }

Lease::~Lease() {
  Core& core = *tensor_->core_;
  if (!held_ || core.forked()) return;
  const std::scoped_lock lock(core.mutex);
  core.pager.release(tensor_->node_, chunks_, writes_);
}

void Lease::commit() {
  if (!writes_) return;
  const Lock lock = tensor_->core_->enter();
  Pager::commit(*tensor_->node_, chunks_);
}

Version::~Version() {
  if (core_->forked()) {
    leak(blocks_);
    return;
  }
  const std::scoped_lock lock(core_->mutex);  // workers count a block's owners under it
  blocks_.clear();
}

void Version::read(const std::function<void(std::span<const std::byte>)>& consume) const {
  core_->enter();
  const Arena buffer(chunk_bytes_);
  BlockIo io(core_->new_queue(), core_->traffic);
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const uint64_t size = std::min(chunk_bytes_, size_bytes_ - i * chunk_bytes_);
    const BlockCopy copy{blocks_[i].get(), {buffer.at(0), size}};
    io.read({&copy, 1});
    consume(copy.data);
  }
}

}  // namespace overspill
