// How `device_memory` is divided, on each GPU.
#pragma once

#include <array>
#include <cstdint>

#include "store/residency.h"

namespace overspill {

// `operand_bytes` is the most that one operator has needed. Throws ConfigError, naming the
// minimum, if the budget is too small.
Areas divide_device_budget(uint64_t budget_bytes, uint64_t largest_tensor_bytes,
                           uint64_t operand_bytes);

// The kinds of tensor that may stay on a GPU, in the order that saves the most traffic.
enum class Kind : uint8_t { kFrozen, kTrained, kGradient, kState, kCarry };
using BytesByKind = std::array<uint64_t, 5>;

// How much of the resident room each kind gets. Adapters, with all that trains them, come first.
BytesByKind share_device(uint64_t resident_bytes, BytesByKind needs);

}  // namespace overspill
