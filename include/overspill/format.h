// How a tensor's elements are stored.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "overspill/dtype.h"

namespace overspill {

// Elements are stored in blocks of a fixed size, and a block of zero bytes must decode to zeros.
// A Format must outlive the tensors that have it.
struct Format {
  // `count` is a multiple of 64 and of `block_elements`. No pointer is aligned beyond its
  // element's size. `weights` is used only by a format with `remainder_of`. `step` is
  // the update's, for a format that rounds with noise.
  using Decode = void (*)(const std::byte* blocks, const std::byte* weights, float* values,
                          size_t count);
  using Encode = void (*)(const float* values, std::byte* blocks, std::byte* weights, size_t count,
                          uint32_t step);

  // A partly filled block takes its full size.
  [[nodiscard]] constexpr uint64_t size_bytes(uint64_t count) const {
    return ((count + block_elements - 1) >> std::countr_zero(block_elements)) * block_bytes;
  }
  [[nodiscard]] bool is_plain() const;

  std::string_view name;
  DType type = DType::kFloat32;  // of the values; only a plain format has another than fp32
  size_t block_elements = 1;     // a power of two, up to 1,024
  size_t block_bytes = 0;        // at most 4 for each element
  // Set if the blocks hold only what a weight of this type lacks of its fp32 master. The values
  // are then the masters, and `encode` writes the weights too.
  std::optional<DType> remainder_of{};
  // Kernels work on plain formats in place: of those, only bf16 and fp16 have a `decode`.
  Decode decode = nullptr;
  Encode encode = nullptr;
};

// An ordinary array of this type. Its name is the type's.
const Format& plain_format(DType type);

// A registered format, such as "bf16" or "bf16_master". Throws Error for an unknown name.
const Format& find_format(std::string_view name);

}  // namespace overspill
