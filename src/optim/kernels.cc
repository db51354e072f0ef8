// Everything that is compiled once for each instruction set.
#include "optim/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "optim/registry.h"
#include "optim/tiles.h"

// foreach_target.h includes this file again for each target, and must precede highway.h.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optim/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace overspill::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// At most a quarter of kVectorElements, for the four sums in sum_as.
template <typename T>
using Tag = hn::CappedTag<T, kVectorElements / 4>;

}  // namespace overspill::HWY_NAMESPACE

#if HWY_ONCE
namespace overspill {
using enum Hyperparameter::Kind;
}  // namespace overspill
#endif

// The registry: one line for each file of formats and of kernels. These files have no include
// guards and include nothing, because they are compiled here, once for each target.
#include "optim/formats/plain-inl.h"
#include "optim/formats/split_master-inl.h"
// These build on the plain ones.
#include "optim/formats/eight_bit-inl.h"
// The kernels need their loop first.
#include "optim/update_loop-inl.h"
// Kernels.
#include "optim/kernels/adagrad-inl.h"
#include "optim/kernels/adam-inl.h"
#include "optim/kernels/lion-inl.h"
#include "optim/kernels/sgd-inl.h"
// Quantized weights.
#include "optim/decode-inl.h"

namespace overspill::HWY_NAMESPACE {
namespace {

template <class Type>
void accumulate_as(const AccumulationArrays& arrays, float factor) {
  const Tag<float> d;
  const hn::RebindToSigned<Tag<float>> i32;
  const hn::Rebind<int16_t, Tag<float>> i16;
  auto* sum = static_cast<uint16_t*>(arrays.sum);
  int16_t* carry = arrays.carry;
  const auto* part = static_cast<const uint16_t*>(arrays.part);
  const size_t count = arrays.count;

  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const auto old = Type::load(d, sum + i);
    const auto low = hn::PromoteTo(i32, hn::LoadU(i16, carry + i));
    const auto joined = hn::BitCast(d, hn::Add(hn::BitCast(i32, old), low));
    // A carry could make a number of an infinity, and a NaN of a zero.
    const auto takes_carry = hn::And(hn::IsFinite(old), hn::Ne(old, hn::Zero(d)));
    const auto scaled = hn::Mul(hn::IfThenElse(takes_carry, joined, old), hn::Set(d, factor));
    const auto total = hn::Add(scaled, Type::load(d, part + i));
    Type::store(d, total, sum + i);
    const auto rounded = Type::load(d, sum + i);
    const auto rest = hn::Sub(hn::BitCast(i32, total), hn::BitCast(i32, rounded));
    hn::StoreU(hn::DemoteTo(i16, rest), i16, carry + i);
  }
}

void accumulate_kernel(const AccumulationArrays& arrays, float factor) {
  if (arrays.type == DType::kBFloat16) return accumulate_as<BFloat16>(arrays, factor);
  accumulate_as<Float16>(arrays, factor);
}

template <class Type, class V>
HWY_INLINE V add_squares(V sum, const typename Type::Element* data) {
  const Tag<double> d;
  if constexpr (std::is_same_v<typename Type::Real, double>) {
    const V values = Type::load(d, data);
    return hn::MulAdd(values, values, sum);
  } else {
    const V values = hn::PromoteTo(d, Type::load(hn::Rebind<float, Tag<double>>(), data));
    return hn::MulAdd(values, values, sum);
  }
}

template <class Type>
double sum_as(const void* data, size_t count) {
  const Tag<double> d;
  const size_t lanes = hn::Lanes(d);
  const auto* elements = static_cast<const typename Type::Element*>(data);
  // Independent sums hide the latency of the addition.
  auto sum0 = hn::Zero(d);
  auto sum1 = sum0;
  auto sum2 = sum0;
  auto sum3 = sum0;
  for (size_t i = 0; i < count; i += 4 * lanes) {
    sum0 = add_squares<Type>(sum0, elements + i);
    sum1 = add_squares<Type>(sum1, elements + i + lanes);
    sum2 = add_squares<Type>(sum2, elements + i + 2 * lanes);
    sum3 = add_squares<Type>(sum3, elements + i + 3 * lanes);
  }
  return hn::GetLane(hn::SumOfLanes(d, hn::Add(hn::Add(sum0, sum1), hn::Add(sum2, sum3))));
}

double sum_kernel(DType type, const void* data, size_t count) {
  if (type == DType::kBFloat16) return sum_as<BFloat16>(data, count);
  if (type == DType::kFloat16) return sum_as<Float16>(data, count);
  if (type == DType::kFloat32) return sum_as<Plain<float>>(data, count);
  return sum_as<Plain<double>>(data, count);
}

int64_t this_target() { return HWY_TARGET; }

}  // namespace
}  // namespace overspill::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace overspill {

HWY_EXPORT(accumulate_kernel);
HWY_EXPORT(decode_kernel);
HWY_EXPORT(sum_kernel);
HWY_EXPORT(this_target);

Registry& registry() {
  static auto* const kRegistry = new Registry;  // never destroyed: workers may outlive main
  return *kRegistry;
}

void accumulate_blocks(const AccumulationArrays& arrays, float factor) {
  HWY_DYNAMIC_DISPATCH(accumulate_kernel)(arrays, factor);
}

double sum_blocks_of_squares(DType type, const void* data, size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_kernel)(type, data, count);
}

void decode_rows(const CodedMatrix& matrix, size_t first_row, size_t end_row, DType type,
                 void* out) {
  HWY_DYNAMIC_DISPATCH(decode_kernel)(matrix, first_row, end_row, type, out);
}

int64_t dispatched_target() { return HWY_DYNAMIC_DISPATCH(this_target)(); }

}  // namespace overspill
#endif
