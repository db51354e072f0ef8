#include "overspill/optimizer.h"

#include <fmt/format.h>

#include <cstring>

#include "optim/float_mode.h"
#include "optim/kernels.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill {
namespace {

// Beside an eps this large, the root of a subnormal second moment is lost in rounding.
constexpr double kSmallestFlushableEps = 1e-10;

void check(const UpdateRule& rule, const UpdateArrays& arrays) {
  const bool split = remainder_type(arrays.weight_type).has_value();
  const bool paired = arrays.gradient_type == arrays.weight_type ||
                      (split && arrays.gradient_type == DType::kFloat32);
  if (arrays.weight_type == DType::kByte || !paired) {
    throw Error(fmt::format(
        "Cannot update {} weights from {} gradients. Weights must be floating-point, and gradients "
        "of the same type, or fp32 for 16-bit weights.",
        dtype_name(arrays.weight_type), dtype_name(arrays.gradient_type)));
  }
  if (rule.step < 1) throw Error(fmt::format("Steps count from 1, but got step {}.", rule.step));

  bool complete = arrays.weight != nullptr && arrays.gradient != nullptr &&
                  (!split || arrays.remainder != nullptr);
  for (size_t i = 0; i < moment_count(rule); ++i) complete &= arrays.moments.at(i) != nullptr;
  if (!complete && arrays.count > 0) {
    throw Error(
        fmt::format("An array is missing: this update needs weights, {}gradients and {} moments.",
                    split ? "remainders, " : "", moment_count(rule)));
  }
}

// The moments of an element that stops getting gradients decay into subnormal numbers and stay
// there. They may be flushed unless the rule would magnify them.
bool may_flush_subnormals(const UpdateRule& rule) {
  if (rule.algorithm == Algorithm::kLion) return false;  // the sign of any nonzero is a full step
  return rule.algorithm == Algorithm::kSgd || rule.eps >= kSmallestFlushableEps;
}

// The elements of an array after its last whole block, padded with zeros to make one more. The
// kernels then give them the same bits as they would anywhere else.
class Tail {
 public:
  explicit Tail(size_t count)
      : first_(round_down(count, kBlockElements)), count_(count % kBlockElements) {}

  void* copy_from(const void* array, DType type) {
    const size_t width = element_bytes(type);
    std::memcpy(block_.data(), static_cast<const std::byte*>(array) + first_ * width,
                count_ * width);
    return block_.data();
  }

  void copy_to(void* array, DType type) const {
    const size_t width = element_bytes(type);
    std::memcpy(static_cast<std::byte*>(array) + first_ * width, block_.data(), count_ * width);
  }

 private:
  size_t first_;
  size_t count_;
  alignas(double) std::array<std::byte, kBlockElements * sizeof(double)> block_{};
};

void update_tail(const UpdateRule& rule, const UpdateArrays& arrays) {
  const std::optional<DType> remainders = remainder_type(arrays.weight_type);
  const DType moments = moment_type(arrays.weight_type);
  Tail weight(arrays.count);
  Tail remainder(arrays.count);
  Tail gradient(arrays.count);
  std::array<Tail, kMaxMoments> moment{Tail(arrays.count), Tail(arrays.count), Tail(arrays.count)};

  UpdateArrays padded = arrays;
  padded.count = kBlockElements;
  padded.weight = weight.copy_from(arrays.weight, arrays.weight_type);
  padded.gradient = gradient.copy_from(arrays.gradient, arrays.gradient_type);
  if (remainders) padded.remainder = remainder.copy_from(arrays.remainder, *remainders);
  for (size_t i = 0; i < moment_count(rule); ++i) {
    padded.moments.at(i) = moment.at(i).copy_from(arrays.moments.at(i), moments);
  }

  update_blocks(rule, padded);

  weight.copy_to(arrays.weight, arrays.weight_type);
  if (remainders) remainder.copy_to(arrays.remainder, *remainders);
  for (size_t i = 0; i < moment_count(rule); ++i) {
    moment.at(i).copy_to(arrays.moments.at(i), moments);
  }
}

}  // namespace

size_t moment_count(const UpdateRule& rule) {
  switch (rule.algorithm) {
    case Algorithm::kAdamW:
    case Algorithm::kAdam:
      return rule.amsgrad ? 3 : 2;
    case Algorithm::kSgd:
      return rule.momentum != 0 ? 1 : 0;
    case Algorithm::kLion:
    case Algorithm::kAdagrad:
      break;
  }
  return 1;
}

void apply_update(const UpdateRule& rule, const UpdateArrays& arrays) {
  check(rule, arrays);
  const FloatMode mode(may_flush_subnormals(rule));
  UpdateArrays blocks = arrays;
  blocks.count = round_down(arrays.count, kBlockElements);
  if (blocks.count > 0) update_blocks(rule, blocks);
  if (blocks.count < arrays.count) update_tail(rule, arrays);
}

void accumulate_gradient(const AccumulationArrays& arrays, float factor) {
  if (element_bytes(arrays.type) != sizeof(*arrays.carry)) {
    throw Error(fmt::format("Gradients in {} need no carry.", dtype_name(arrays.type)));
  }
  const FloatMode mode(/*flush_subnormals=*/false);
  AccumulationArrays blocks = arrays;
  blocks.count = round_down(arrays.count, kBlockElements);
  accumulate_blocks(blocks, factor);
  if (blocks.count == arrays.count) return;

  Tail sum(arrays.count);
  Tail carry(arrays.count);
  Tail part(arrays.count);
  accumulate_blocks({.type = arrays.type,
                     .count = kBlockElements,
                     .sum = sum.copy_from(arrays.sum, arrays.type),
                     .carry = static_cast<int16_t*>(carry.copy_from(arrays.carry, arrays.type)),
                     .part = part.copy_from(arrays.part, arrays.type)},
                    factor);
  sum.copy_to(arrays.sum, arrays.type);
  carry.copy_to(arrays.carry, arrays.type);
}

double sum_of_squares(DType type, const void* data, size_t count) {
  if (type == DType::kByte) throw Error("Cannot sum the squares of non-floating-point elements.");
  const FloatMode mode(/*flush_subnormals=*/false);
  const size_t whole = round_down(count, kBlockElements);
  const double sum = sum_blocks_of_squares(type, data, whole);
  if (whole == count) return sum;
  Tail tail(count);
  return sum + sum_blocks_of_squares(type, tail.copy_from(data, type), kBlockElements);
}

}  // namespace overspill
