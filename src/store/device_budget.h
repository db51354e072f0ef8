// How `device_memory` is divided, on each GPU.
#pragma once

#include <cstdint>

namespace overspill {

struct DeviceLayout {
  uint64_t window_bytes = 0;    // tensors that pass through
  uint64_t resident_bytes = 0;  // tensors that stay
};

// `operand_bytes` is the most that one operator has needed. Throws ConfigError, naming the
// minimum, if the budget is below it.
DeviceLayout divide_device_budget(uint64_t budget_bytes, uint64_t largest_tensor_bytes,
                                  uint64_t operand_bytes);

}  // namespace overspill
