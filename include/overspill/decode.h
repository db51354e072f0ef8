// Decodes quantized weights whose formats are a table of values and a scale for each block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "overspill/dtype.h"

namespace overspill {

// A block's columns are a multiple of this, unless one block spans the row.
inline constexpr size_t kDecodedColumnsUnit = 16;

// A row-major matrix whose elements are table[code] * scale, in fp32. Blocks at the edges may be
// cut short.
struct CodedMatrix {
  std::span<const uint8_t> codes;
  std::span<const float> table;   // 256 values, or 16 for two codes a byte
  std::span<const float> scales;  // row-major
  size_t rows = 0;
  size_t columns = 0;  // even for two codes a byte, unless there is one row
  size_t block_rows = 1;
  size_t block_columns = 0;
  bool is_high_first = false;  // of a byte's two codes
};

// Rounds to fp32, bf16 or fp16, on PyTorch's threads. Throws Error if the sizes do not fit.
void decode(const CodedMatrix& matrix, DType type, std::span<std::byte> out);

}  // namespace overspill
