// The engine's records of a tensor and of a pending update. The engine's lock guards every field,
// and must also be held when the last reference goes. Workers read only the constant fields, and an
// update's rule and names, without the lock.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "overspill/format.h"
#include "overspill/optimizer.h"
#include "store/block_io.h"
#include "store/extent.h"
#include "store/frames.h"

namespace overspill {

using Lock = std::unique_lock<std::mutex>;

struct Core;
struct Node;
struct Version;
using NodeRef = std::shared_ptr<Node>;

// One recorded step. An update and its outputs refer to each other until `retire`.
struct Update {
  void retire();  // once the update is applied or cancelled
  // Whether a worker or an overwriting lease has this chunk of any operand.
  [[nodiscard]] bool is_blocked(size_t chunk) const;

  UpdateRule rule;
  std::vector<NodeRef> outputs;  // the weight first
  NodeRef gradient;
  std::vector<std::string_view> names;  // of the operands: the outputs, then the gradient
  std::vector<bool> applied;            // by chunk
  size_t chunks_left = 0;
};

// The disk space that is counted for one kind of tensor.
struct DiskUse {
  uint64_t bytes = 0;
  uint64_t peak_bytes = 0;
};

struct Node : Extent, std::enable_shared_from_this<Node> {
  Node(Frames& frames, const Format& tensor_format, uint64_t elements, Role tensor_role,
       uint64_t order_key, uint64_t most_chunk_elements,
       std::shared_ptr<const Source> tensor_source);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node() override;

  [[nodiscard]] bool awaits_update(size_t chunk) const {
    return pending && !pending->applied[chunk];
  }
  [[nodiscard]] uint64_t elements_of(size_t chunk) const {
    return std::min(chunk_elements, count - chunk * chunk_elements);
  }
  [[nodiscard]] BlockCopy copy_of(size_t chunk, Block* block, std::span<std::byte> data) const {
    return {block, data, source.get(), chunk * chunk_bytes};
  }
  // Whether no handle or update can see the values any more.
  [[nodiscard]] bool abandoned() const { return orphaned && !pending && readers.empty(); }

  // Moves the node's size from `disk_use` to `use`. Either may be null.
  void count_in(DiskUse* use);

  const Format& format;
  const uint64_t count;
  const uint64_t chunk_elements;
  const std::shared_ptr<const Source> source;  // null for zeros
  uint64_t birth = 0;                          // the place in the order of creation
  DiskUse* disk_use = nullptr;                 // set once disk space is reserved
  // Snapshots that see this node's values as they are after any pending update.
  std::vector<std::shared_ptr<Version>> versions;

  std::shared_ptr<Update> pending;  // the update that will write this node
  std::vector<Update*> readers;     // the updates that still need this node as their gradient
  uint64_t generation = 0;          // counts writes and recorded updates
  size_t writers = 0;               // leases that may be changing the frame
  size_t coming_writers = 0;        // callers that wait for such a lease
  bool orphaned = false;            // the Tensor handle is gone
  bool borrowed = false;  // has a source, and no write is expected, so needs no disk space
  // Of a read of a borrowed tensor. That loses nothing, so it fails only the tensor's next user.
  std::exception_ptr source_failure;
  void throw_source_failure() {
    if (source_failure) std::rethrow_exception(std::exchange(source_failure, nullptr));
  }
  bool prefetched = false;  // by Engine::prefetch, and not used since
  bool requested = false;   // read-ahead has asked for every chunk

 private:
  Frames& frames_;
};

}  // namespace overspill
