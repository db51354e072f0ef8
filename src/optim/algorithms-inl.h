// One step of each algorithm on one vector. The operations, their order and the places where a
// multiply and an add are fused are those of torch.optim's single-tensor code on a CPU. As there,
// constants are worked out in double and then rounded to T.
//
// Each call takes the master weight and the scaled gradient of the elements from `i` on, updates
// their moments, and returns the new master. Every `if` goes the same way for a whole tensor.
#if defined(OVERSPILL_OPTIM_ALGORITHMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OVERSPILL_OPTIM_ALGORITHMS_INL_H
#undef OVERSPILL_OPTIM_ALGORITHMS_INL_H
#else
#define OVERSPILL_OPTIM_ALGORITHMS_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>

#include "overspill/optimizer.h"

HWY_BEFORE_NAMESPACE();
namespace overspill::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Skipped at 0, which would otherwise turn an infinite weight into NaN.
template <class D, class V>
HWY_INLINE V add_decay(D d, V gradient, V weight, hn::TFromD<D> decay) {
  return decay == 0 ? gradient : hn::MulAdd(hn::Set(d, decay), weight, gradient);
}

inline double bias_correction(const UpdateRule& rule, double beta) {
  return rule.bias_correction ? 1 - std::pow(beta, static_cast<double>(rule.step)) : 1;
}

template <typename T>
class Adam {
 public:
  Adam(const UpdateRule& rule, const UpdateArrays& arrays)
      : exp_avg_(static_cast<T*>(arrays.moments[0])),
        exp_avg_sq_(static_cast<T*>(arrays.moments[1])),
        max_exp_avg_sq_(rule.amsgrad ? static_cast<T*>(arrays.moments[2]) : nullptr),
        shrink_(rule.algorithm == Algorithm::kAdamW ? 1 - rule.lr * rule.weight_decay : 1),
        decay_(rule.algorithm == Algorithm::kAdamW ? 0 : rule.weight_decay),
        lerp_weight_(1 - rule.beta1),
        lerp_from_end_(std::abs(lerp_weight_) >= T{0.5}),
        beta2_(rule.beta2),
        one_less_beta2_(1 - rule.beta2),
        correction2_sqrt_(std::sqrt(bias_correction(rule, rule.beta2))),
        eps_(rule.eps),
        step_size_(-rule.lr / bias_correction(rule, rule.beta1)) {
    if (lerp_from_end_) lerp_weight_ -= 1;
  }

  template <class D, class V>
  HWY_INLINE V operator()(D d, V weight, V gradient, size_t i) const {
    gradient = add_decay(d, gradient, weight, decay_);

    V mean = hn::LoadU(d, exp_avg_ + i);
    mean = hn::MulAdd(hn::Set(d, lerp_weight_), hn::Sub(gradient, mean),
                      lerp_from_end_ ? gradient : mean);
    V square = hn::Mul(hn::LoadU(d, exp_avg_sq_ + i), hn::Set(d, beta2_));
    square = hn::MulAdd(hn::Mul(hn::Set(d, one_less_beta2_), gradient), gradient, square);
    hn::StoreU(mean, d, exp_avg_ + i);
    hn::StoreU(square, d, exp_avg_sq_ + i);
    if (max_exp_avg_sq_ != nullptr) {
      // Unlike hn::Max, this keeps a NaN from either side.
      const V peak = hn::LoadU(d, max_exp_avg_sq_ + i);
      square = hn::IfThenElse(hn::Or(hn::Gt(square, peak), hn::IsNaN(square)), square, peak);
      hn::StoreU(square, d, max_exp_avg_sq_ + i);
    }

    const V denominator =
        hn::Add(hn::Div(hn::Sqrt(square), hn::Set(d, correction2_sqrt_)), hn::Set(d, eps_));
    return hn::Add(hn::Mul(weight, hn::Set(d, shrink_)),
                   hn::Div(hn::Mul(hn::Set(d, step_size_), mean), denominator));
  }

 private:
  T* exp_avg_;
  T* exp_avg_sq_;
  T* max_exp_avg_sq_;  // null without amsgrad
  T shrink_;
  T decay_;
  T lerp_weight_;
  bool lerp_from_end_;  // torch.lerp starts from whichever end is nearer
  T beta2_;
  T one_less_beta2_;
  T correction2_sqrt_;
  T eps_;
  T step_size_;
};

template <typename T>
class Sgd {
 public:
  Sgd(const UpdateRule& rule, const UpdateArrays& arrays)
      : buffer_(rule.momentum != 0 ? static_cast<T*>(arrays.moments[0]) : nullptr),
        first_step_(rule.step == 1),
        nesterov_(rule.nesterov),
        decay_(rule.weight_decay),
        momentum_(rule.momentum),
        undamped_(1 - rule.dampening),
        step_size_(-rule.lr) {}

  template <class D, class V>
  HWY_INLINE V operator()(D d, V weight, V gradient, size_t i) const {
    gradient = add_decay(d, gradient, weight, decay_);
    if (buffer_ != nullptr) {
      V velocity = gradient;
      if (!first_step_) {
        velocity = hn::MulAdd(hn::Set(d, undamped_), gradient,
                              hn::Mul(hn::LoadU(d, buffer_ + i), hn::Set(d, momentum_)));
      }
      hn::StoreU(velocity, d, buffer_ + i);
      gradient = nesterov_ ? hn::MulAdd(hn::Set(d, momentum_), velocity, gradient) : velocity;
    }
    return hn::MulAdd(hn::Set(d, step_size_), gradient, weight);
  }

 private:
  T* buffer_;  // null without momentum
  bool first_step_;
  bool nesterov_;
  T decay_;
  T momentum_;
  T undamped_;
  T step_size_;
};

// Not in torch.optim: from Chen et al., "Symbolic Discovery of Optimization Algorithms".
template <typename T>
class Lion {
 public:
  Lion(const UpdateRule& rule, const UpdateArrays& arrays)
      : exp_avg_(static_cast<T*>(arrays.moments[0])),
        shrink_(1 - rule.lr * rule.weight_decay),
        beta1_(rule.beta1),
        one_less_beta1_(1 - rule.beta1),
        beta2_(rule.beta2),
        one_less_beta2_(1 - rule.beta2),
        step_size_(-rule.lr) {}

  template <class D, class V>
  HWY_INLINE V operator()(D d, V weight, V gradient, size_t i) const {
    const V mean = hn::LoadU(d, exp_avg_ + i);
    const V blend =
        hn::MulAdd(hn::Set(d, one_less_beta1_), gradient, hn::Mul(mean, hn::Set(d, beta1_)));
    hn::StoreU(hn::MulAdd(hn::Set(d, one_less_beta2_), gradient, hn::Mul(mean, hn::Set(d, beta2_))),
               d, exp_avg_ + i);
    // Zero and NaN fail the comparison, and are their own signs.
    const V sign = hn::IfThenElse(hn::Gt(hn::Abs(blend), hn::Zero(d)),
                                  hn::CopySignToAbs(hn::Set(d, T{1}), blend), blend);
    return hn::MulAdd(hn::Set(d, step_size_), sign, hn::Mul(weight, hn::Set(d, shrink_)));
  }

 private:
  T* exp_avg_;
  T shrink_;
  T beta1_;
  T one_less_beta1_;
  T beta2_;
  T one_less_beta2_;
  T step_size_;
};

template <typename T>
class Adagrad {
 public:
  Adagrad(const UpdateRule& rule, const UpdateArrays& arrays)
      : sum_(static_cast<T*>(arrays.moments[0])),
        decay_(rule.weight_decay),
        eps_(rule.eps),
        step_size_(-rule.lr / (1 + static_cast<double>(rule.step - 1) * rule.lr_decay)) {}

  template <class D, class V>
  HWY_INLINE V operator()(D d, V weight, V gradient, size_t i) const {
    gradient = add_decay(d, gradient, weight, decay_);
    const V sum = hn::MulAdd(gradient, gradient, hn::LoadU(d, sum_ + i));
    hn::StoreU(sum, d, sum_ + i);
    const V denominator = hn::Add(hn::Sqrt(sum), hn::Set(d, eps_));
    return hn::Add(weight, hn::Div(hn::Mul(hn::Set(d, step_size_), gradient), denominator));
  }

 private:
  T* sum_;
  T decay_;
  T eps_;
  T step_size_;
};

}  // namespace overspill::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
