#include "engine/node.h"

#include <algorithm>

namespace overspill {
namespace {

// The operands of an update have chunks of equally many elements, whatever their formats. Only fp64
// meets the limit, and all operands of an fp64 update are fp64. Bytes take part in no update.
uint64_t chunk_elements_for(const Format& format, uint64_t most) {
  if (format.type == DType::kByte) return most * sizeof(float);
  return std::min(most, kMaxChunkBytes / element_bytes(format.type));
}

// Each whole chunk is padded, so that the next one is aligned for direct I/O.
Extent::Shape shape_for(const Format& format, uint64_t count, uint64_t chunk_elements) {
  const uint64_t chunk_bytes = round_up(format.size_bytes(chunk_elements), kIoAlignment);
  return {count / chunk_elements * chunk_bytes + format.size_bytes(count % chunk_elements),
          chunk_bytes};
}

}  // namespace

void Update::retire() {
  if (!gradient) return;
  std::erase(gradient->readers, this);
  gradient.reset();
  chunks_left = 0;
  // The last of these references may be the one that keeps this object alive.
  const std::vector<NodeRef> nodes = std::move(outputs);
  for (const NodeRef& node : nodes) node->pending.reset();
}

bool Update::is_blocked(size_t chunk) const {
  const auto blocked = [chunk](const NodeRef& node) {
    return node->chunks[chunk].busy || node->chunks[chunk].overwriting();
  };
  return blocked(gradient) || std::ranges::any_of(outputs, blocked);
}

Node::Node(Frames& frames, const Format& tensor_format, uint64_t elements, Role tensor_role,
           uint64_t order_key, uint64_t most_chunk_elements,
           std::shared_ptr<const Source> tensor_source)
    : Extent(shape_for(tensor_format, elements,
                       chunk_elements_for(tensor_format, most_chunk_elements)),
             tensor_role, order_key),
      format(tensor_format),
      count(elements),
      chunk_elements(chunk_elements_for(format, most_chunk_elements)),
      source(std::move(tensor_source)),
      frames_(frames) {
  if (!source) return;
  borrowed = true;
  for (Chunk& chunk : chunks) chunk.sum_of_squares.reset();
}

Node::~Node() {
  frames_.evict(*this);
  count_in(nullptr);
}

void Node::count_in(DiskUse* use) {
  if (disk_use != nullptr) disk_use->bytes -= room_bytes;
  disk_use = use;
  if (use == nullptr) return;
  use->bytes += room_bytes;
  use->peak_bytes = std::max(use->peak_bytes, use->bytes);
}

}  // namespace overspill
