// Optimizer arithmetic on memory, with torch.optim's formulas. The functions run on the calling
// thread and are thread-safe. An element's result does not depend on where it lies in a call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "overspill/dtype.h"

namespace overspill {

enum class Algorithm : uint8_t { kAdamW, kAdam, kSgd, kLion, kAdagrad };

// Everything that one step of one tensor depends on, besides its arrays.
struct UpdateRule {
  Algorithm algorithm = Algorithm::kAdamW;
  int64_t step = 1;           // counts this tensor's updates from 1
  double gradient_scale = 1;  // the clip factor over the loss scale
  double lr = 1e-3;
  double weight_decay = 0;  // decoupled in AdamW and Lion, added to the gradient in the others
  bool maximize = false;
  double beta1 = 0.9;  // Adam, AdamW, Lion
  double beta2 = 0.999;
  double eps = 1e-8;            // Adam, AdamW, Adagrad
  bool amsgrad = false;         // Adam, AdamW
  bool bias_correction = true;  // Adam, AdamW
  double momentum = 0;          // SGD; its buffer starts as the gradient of step 1
  double dampening = 0;
  bool nesterov = false;
  double lr_decay = 0;  // Adagrad
};

inline constexpr size_t kMaxMoments = 3;

// How many state arrays the rule keeps, in the order of torch.optim: exp_avg, exp_avg_sq and
// max_exp_avg_sq; or momentum_buffer; or sum.
size_t moment_count(const UpdateRule& rule);

// Moments are fp64 for fp64 weights and fp32 for all others.
constexpr DType moment_type(DType weight) {
  return weight == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// A 16-bit weight and its remainder make up the fp32 master, and a remainder of zero bits means
// that the master equals the weight.
//   bf16: 16 bits; master bits = (weight bits << 16) + remainder as int16. The weight is the
//         master rounded to nearest, ties away from zero.
//   fp16: fp32; master = weight + remainder, exactly. The weight is rounded to nearest even.
//         One that overflows to infinity has a remainder of zero.
// NaN stays NaN. Wider weights have no remainder.
constexpr std::optional<DType> remainder_type(DType weight) {
  if (weight == DType::kBFloat16) return DType::kBFloat16;
  if (weight == DType::kFloat16) return DType::kFloat32;
  return std::nullopt;
}

// So many elements of each array fit in the first-level cache together.
inline constexpr size_t kTileElements = 1024;

// Arrays of `count` elements, aligned to their element size only.
struct UpdateArrays {
  DType weight_type = DType::kFloat32;
  DType gradient_type = DType::kFloat32;  // the weight's type, or fp32 for a 16-bit weight
  size_t count = 0;
  void* weight = nullptr;
  void* remainder = nullptr;
  const void* gradient = nullptr;
  std::array<void*, kMaxMoments> moments{};
  bool prefetch = false;  // for a caller that goes tile by tile: fetch the next one meanwhile
};

// Throws Error for types that do not go together, a missing array or a step below 1.
// On x86, subnormal numbers (below 1.2e-38 in fp32) count as zero, for speed, except where the rule
// would magnify them: in Lion, and with an eps below 1e-10. fp16's subnormals are always kept.
void apply_update(const UpdateRule& rule, const UpdateArrays& arrays);

// A sum of 16-bit gradients with the precision of fp32. `sum` is the total rounded to nearest,
// and `carry` is the total's fp32 bits less those of `sum`, saturated. A zero carry adds nothing.
struct AccumulationArrays {
  DType type = DType::kBFloat16;  // of `sum` and `part`
  size_t count = 0;
  void* sum = nullptr;
  int16_t* carry = nullptr;
  const void* part = nullptr;
};

// Makes the total `factor` times itself, plus `part`. Throws Error for a type that is not 16-bit.
void accumulate_gradient(const AccumulationArrays& arrays, float factor);

// Summed in fp64, so it is finite exactly when all elements (of 32 bits or fewer) are.
// Throws Error for kByte.
double sum_of_squares(DType type, const void* data, size_t count);

// The instruction set in use, such as "AVX2", and all that this build and machine have.
std::string simd_target();
std::vector<std::string> simd_targets();

// For tests and benchmarks: call it while no kernel runs. An empty name restores the best target.
// Throws ConfigError for a name that is not in simd_targets().
void use_simd_target(std::string_view name);

}  // namespace overspill
