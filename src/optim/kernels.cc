#include "optim/kernels.h"

#include <type_traits>

// foreach_target.h includes this file again for each target, and must precede highway.h.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optim/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "optim/algorithms-inl.h"
#include "optim/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace overspill::HWY_NAMESPACE {
namespace {

// At most a quarter of a block, for the four sums below.
template <typename T>
using Tag = hn::CappedTag<T, kBlockElements / 4>;

// Into the second-level cache. An address past the array's end does no harm.
template <typename T>
HWY_INLINE void prefetch_next_tile(const T* array, size_t i) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + (i + kTileElements) * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-int-to-ptr)
}

template <template <typename> class Step, class Weight, class Gradient>
void update_loop(const UpdateRule& rule, const UpdateArrays& arrays) {
  using Real = typename Weight::Real;
  const Tag<Real> d;
  // All in locals, which no store can alias, so that they stay in registers.
  const Step<Real> step(rule, arrays);
  const auto scale =
      hn::Set(d, static_cast<Real>(rule.maximize ? -rule.gradient_scale : rule.gradient_scale));
  auto* weight = static_cast<typename Weight::Element*>(arrays.weight);
  auto* remainder = static_cast<typename Weight::Remainder*>(arrays.remainder);
  const auto* gradient = static_cast<const typename Gradient::Element*>(arrays.gradient);
  const size_t count = arrays.count;
  const auto* first_moment = static_cast<const Real*>(arrays.moments[0]);
  const auto* second_moment = static_cast<const Real*>(arrays.moments[1]);
  const bool prefetch = arrays.prefetch;

  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    if (prefetch) {
      prefetch_next_tile(weight, i);
      prefetch_next_tile(gradient, i);
      if (sizeof(*weight) < sizeof(Real)) prefetch_next_tile(remainder, i);
      if (first_moment != nullptr) prefetch_next_tile(first_moment, i);
      if (second_moment != nullptr) prefetch_next_tile(second_moment, i);
    }
    const auto master = Weight::load_master(d, weight, remainder, i);
    const auto scaled = hn::Mul(Gradient::load(d, gradient + i), scale);
    Weight::store_master(d, step(d, master, scaled, i), weight, remainder, i);
  }
}

template <class Weight, class Gradient>
void update_as(const UpdateRule& rule, const UpdateArrays& arrays) {
  switch (rule.algorithm) {
    case Algorithm::kAdamW:
    case Algorithm::kAdam:
      return update_loop<Adam, Weight, Gradient>(rule, arrays);
    case Algorithm::kSgd:
      return update_loop<Sgd, Weight, Gradient>(rule, arrays);
    case Algorithm::kLion:
      return update_loop<Lion, Weight, Gradient>(rule, arrays);
    case Algorithm::kAdagrad:
      return update_loop<Adagrad, Weight, Gradient>(rule, arrays);
  }
}

void update_kernel(const UpdateRule& rule, const UpdateArrays& arrays) {
  const bool wide_gradient = arrays.gradient_type == DType::kFloat32;
  switch (arrays.weight_type) {
    case DType::kBFloat16:
      return wide_gradient ? update_as<BFloat16, Plain<float>>(rule, arrays)
                           : update_as<BFloat16, BFloat16>(rule, arrays);
    case DType::kFloat16:
      return wide_gradient ? update_as<Float16, Plain<float>>(rule, arrays)
                           : update_as<Float16, Float16>(rule, arrays);
    case DType::kFloat32:
      return update_as<Plain<float>, Plain<float>>(rule, arrays);
    case DType::kFloat64:
      return update_as<Plain<double>, Plain<double>>(rule, arrays);
    case DType::kByte:
      return;
  }
}

template <class Format>
void accumulate_as(const AccumulationArrays& arrays, float factor) {
  const Tag<float> d;
  const hn::RebindToSigned<Tag<float>> i32;
  const hn::Rebind<int16_t, Tag<float>> i16;
  auto* sum = static_cast<uint16_t*>(arrays.sum);
  int16_t* carry = arrays.carry;
  const auto* part = static_cast<const uint16_t*>(arrays.part);
  const size_t count = arrays.count;

  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const auto old = Format::load(d, sum + i);
    const auto low = hn::PromoteTo(i32, hn::LoadU(i16, carry + i));
    const auto joined = hn::BitCast(d, hn::Add(hn::BitCast(i32, old), low));
    // A carry could make a number of an infinity, and a NaN of a zero.
    const auto takes_carry = hn::And(hn::IsFinite(old), hn::Ne(old, hn::Zero(d)));
    const auto scaled = hn::Mul(hn::IfThenElse(takes_carry, joined, old), hn::Set(d, factor));
    const auto total = hn::Add(scaled, Format::load(d, part + i));
    Format::store(d, total, sum + i);
    const auto rounded = Format::load(d, sum + i);
    const auto rest = hn::Sub(hn::BitCast(i32, total), hn::BitCast(i32, rounded));
    hn::StoreU(hn::DemoteTo(i16, rest), i16, carry + i);
  }
}

void accumulate_kernel(const AccumulationArrays& arrays, float factor) {
  if (arrays.type == DType::kBFloat16) return accumulate_as<BFloat16>(arrays, factor);
  accumulate_as<Float16>(arrays, factor);
}

template <class Format, class V>
HWY_INLINE V add_squares(V sum, const typename Format::Element* data) {
  const Tag<double> d;
  if constexpr (std::is_same_v<typename Format::Real, double>) {
    const V values = Format::load(d, data);
    return hn::MulAdd(values, values, sum);
  } else {
    const V values = hn::PromoteTo(d, Format::load(hn::Rebind<float, Tag<double>>(), data));
    return hn::MulAdd(values, values, sum);
  }
}

template <class Format>
double sum_as(const void* data, size_t count) {
  const Tag<double> d;
  const size_t lanes = hn::Lanes(d);
  const auto* elements = static_cast<const typename Format::Element*>(data);
  // Independent sums hide the latency of the addition.
  auto sum0 = hn::Zero(d);
  auto sum1 = sum0;
  auto sum2 = sum0;
  auto sum3 = sum0;
  for (size_t i = 0; i < count; i += 4 * lanes) {
    sum0 = add_squares<Format>(sum0, elements + i);
    sum1 = add_squares<Format>(sum1, elements + i + lanes);
    sum2 = add_squares<Format>(sum2, elements + i + 2 * lanes);
    sum3 = add_squares<Format>(sum3, elements + i + 3 * lanes);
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

HWY_EXPORT(update_kernel);
HWY_EXPORT(accumulate_kernel);
HWY_EXPORT(sum_kernel);
HWY_EXPORT(this_target);

void update_blocks(const UpdateRule& rule, const UpdateArrays& arrays) {
  HWY_DYNAMIC_DISPATCH(update_kernel)(rule, arrays);
}

void accumulate_blocks(const AccumulationArrays& arrays, float factor) {
  HWY_DYNAMIC_DISPATCH(accumulate_kernel)(arrays, factor);
}

double sum_blocks_of_squares(DType type, const void* data, size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_kernel)(type, data, count);
}

int64_t dispatched_target() { return HWY_DYNAMIC_DISPATCH(this_target)(); }

}  // namespace overspill
#endif
