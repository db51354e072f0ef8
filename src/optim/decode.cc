#include "overspill/decode.h"

#include <algorithm>

#include "base/threads.h"
#include "optim/float_mode.h"
#include "optim/kernels.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill {
namespace {

constexpr size_t kPartElements = 1 << 17;

bool fits(const CodedMatrix& matrix, DType type, size_t out_bytes) {
  const size_t count = matrix.rows * matrix.columns;
  const bool is_halved = matrix.table.size() == 16;
  if (type == DType::kByte || type == DType::kFloat64 || out_bytes != count * element_bytes(type) ||
      matrix.block_rows == 0 || matrix.block_columns == 0) {
    return false;
  }
  const size_t blocks =
      divide_up(matrix.rows, matrix.block_rows) * divide_up(matrix.columns, matrix.block_columns);
  return (is_halved ? matrix.columns % 2 == 0 || matrix.rows == 1 : matrix.table.size() == 256) &&
         matrix.codes.size() == (is_halved ? divide_up(count, 2) : count) &&
         matrix.scales.size() == blocks &&
         (matrix.block_columns % kDecodedColumnsUnit == 0 ||
          matrix.block_columns >= matrix.columns);
}

}  // namespace

void decode(const CodedMatrix& matrix, DType type, std::span<std::byte> out) {
  if (!fits(matrix, type, out.size())) {
    throw Error("A quantized weight's codes and scales do not fit its shape. Fetch it again.");
  }
  const size_t parts =
      std::min(divide_up(matrix.rows * matrix.columns, kPartElements), matrix.rows);
  run_on_openmp_team(parts, [&](size_t part) {
    const FloatMode mode(/*flush_subnormals=*/false);
    decode_rows(matrix, matrix.rows * part / parts, matrix.rows * (part + 1) / parts, type,
                out.data());
  });
}

}  // namespace overspill
