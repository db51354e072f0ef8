#include "engine/node.h"

#include <algorithm>

namespace overspill {
namespace {

// The tensors of an update have chunks of equally many elements, whatever their types.
uint64_t chunk_bytes_for(DType type) {
  if (type == DType::kByte) return kMaxChunkBytes;
  return std::min(kMaxChunkBytes, kMaxChunkBytes / sizeof(float) * element_bytes(type));
}

}  // namespace

void Update::retire() {
  if (!gradient) return;
  std::erase(gradient->readers, this);
  gradient.reset();
  chunks_left = 0;
  // The last of these references may be the one that keeps this object alive.
  const std::vector<NodeRef> nodes = std::move(outputs);
  for (const NodeRef& node : nodes) node->owed.reset();
}

Node::Node(Frames& frames, DType element_type, uint64_t count, Role tensor_role, uint64_t order_key)
    : Extent(count * element_bytes(element_type), chunk_bytes_for(element_type)),
      type(element_type),
      role(tensor_role),
      key(order_key),
      work(chunks.size(), {.sum_of_squares = 0.0}),
      frames_(frames) {}

Node::~Node() { frames_.evict(*this); }

}  // namespace overspill
