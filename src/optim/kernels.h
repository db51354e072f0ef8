// The vector loops behind optimizer.h, compiled once for each instruction set.
#pragma once

#include "overspill/decode.h"
#include "overspill/optimizer.h"

namespace overspill {

// The loops take multiples of this many elements: a whole number of vectors on every target.
inline constexpr size_t kVectorElements = 64;

// The types and arrays must have been checked.
void accumulate_blocks(const AccumulationArrays& arrays, float factor);
double sum_blocks_of_squares(DType type, const void* data, size_t count);
void decode_rows(const CodedMatrix& matrix, size_t first_row, size_t end_row, DType type,
                 void* out);

// Highway's bit for the instruction set that the kernels are dispatched to.
int64_t dispatched_target();

}  // namespace overspill
