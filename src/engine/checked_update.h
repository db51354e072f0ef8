// An update and the checksums around it, in one pass over memory.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "base/checksum.h"
#include "overspill/optimizer.h"

namespace overspill {

struct CheckedArray {
  DType type;
  std::span<std::byte> data;
  // Each that is present takes in the data.
  std::optional<RunningChecksum> before{};
  std::optional<RunningChecksum> after{};
};

// `arrays` are the weight, its remainder if it has one, the moments, and last the gradient.
void update_and_check(const UpdateRule& rule, std::span<CheckedArray> arrays);

}  // namespace overspill
