// How the one memory setting is divided.
#pragma once

#include <cstddef>
#include <cstdint>

#include "overspill/io_tuning.h"
#include "overspill/size.h"
#include "store/residency.h"

namespace overspill {

// The largest chunk, and so the size of a staging buffer.
inline constexpr uint64_t kMaxChunkBytes = IoTuning::kLargestBlockBytes;
inline constexpr uint64_t kMinStagingBytes = 8 * kMaxChunkBytes;
inline constexpr uint64_t kMaxStagingBytes = 96 * kMaxChunkBytes;

// What the budget must have room for. The sizes only ever grow.
struct Demand {
  uint64_t largest_tensor_bytes = 0;
  uint64_t operand_bytes = 0;  // the most that one operator has needed in the window
  uint64_t cache_bytes = 0;    // the least for a device cache in host memory
  size_t local_ranks = 1;      // each has such a budget, and errors name the sum

  bool operator==(const Demand&) const = default;
};

// What the tensors are expected to add up to.
struct Footprint {
  uint64_t weight_bytes = 0;
  uint64_t paged_bytes = 0;          // with the gradients, which are all that the window serves
  uint64_t total_bytes = 0;          // with the optimizer state
  uint64_t wished_window_bytes = 0;  // for interleaved micro-batches; see Engine::widen_window
};

// The parts of the arena. The rest of the budget is left free for the dense gradients that
// autograd allocates.
struct Layout {
  uint64_t resident_bytes = 0;    // tensors that stay
  uint64_t adapter_bytes = 0;     // of those, for a few trained weights, their gradients and state
  uint64_t window_bytes = 0;      // tensors that pass through
  uint64_t staging_bytes = 0;     // chunks of optimizer state, while they are updated
  uint64_t heap_slack_bytes = 0;  // of the free part, what malloc may keep after a free
  uint64_t cache_bytes = 0;       // of the free part, what a device cache may take

  [[nodiscard]] Areas areas() const { return {window_bytes, resident_bytes, adapter_bytes}; }
  bool operator==(const Layout&) const = default;
};

// A device cache holds two large operands and some small ones, with the padding that makes shards
// equal.
uint64_t least_cache_bytes(uint64_t largest_tensor_bytes);

uint64_t minimum_budget(Demand demand);

// Throws ConfigError, naming the minimum, if the budget is too small.
Layout divide_budget(uint64_t budget_bytes, Demand demand, Footprint footprint = {});

// The disk space to set aside for tensors of `total_bytes`.
uint64_t disk_bytes_for(uint64_t total_bytes, const Layout& layout, uint64_t largest_tensor_bytes,
                        uint64_t borrowed_bytes = 0);
// The resident room that such tensors leave over.
uint64_t spare_bytes_beside(uint64_t total_bytes, const Layout& layout,
                            uint64_t largest_tensor_bytes);

}  // namespace overspill
