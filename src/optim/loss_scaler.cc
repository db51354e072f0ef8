#include "overspill/loss_scaler.h"

#include <fmt/format.h>

#include <algorithm>

#include "overspill/error.h"

namespace overspill {
namespace {

constexpr double kSmallestScale = 0x1p-24;
constexpr double kLargestScale = 0x1p127;  // the scale must stay finite in fp32
constexpr double kClipEpsilon = 1e-6;

}  // namespace

void LossScaler::update(bool overflow) {
  if (!config.dynamic) return;
  if (!overflow) {
    ++clean_updates;
    const bool grow = clean_updates > 1 && (clean_updates - 1) % config.window == 0;
    if (grow) scale = std::min(2 * scale, kLargestScale);
    if (grow || config.consecutive_hysteresis) hysteresis_left = config.hysteresis;
    return;
  }
  clean_updates = 0;
  if (hysteresis_left > 1) {
    --hysteresis_left;
    return;
  }
  const double minimum = std::max(config.minimum, kSmallestScale);
  if (scale <= minimum) {
    throw Error(fmt::format(
        "Gradients are not finite even at the smallest loss scale, {}. Train in bf16 or fp32, or "
        "lower the learning rate or fp16.min_loss_scale.",
        scale));
  }
  scale = std::max(scale / 2, minimum);
}

double clip_factor(double norm, double limit) {
  if (limit == 0) return 1;
  return std::min(limit / (norm + kClipEpsilon), 1.0);  // in this order, NaN stays NaN
}

}  // namespace overspill
