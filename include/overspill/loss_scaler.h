// The two factors that gradients are multiplied by: the loss scale and the clip factor.
#pragma once

#include <cstdint>

namespace overspill {

// The default is no scaling.
struct LossScaleConfig {
  bool dynamic = false;
  double initial = 1;
  double minimum = 1;                   // 0 stands for 2^-24, so that a run of NaNs still ends
  int64_t window = 1000;                // clean updates between doublings
  int64_t hysteresis = 2;               // the scale is first halved on this many overflows
  bool consecutive_hysteresis = false;  // a clean update forgives earlier overflows
};

// DeepSpeed's rule. The members are the whole state, for a checkpoint to save and restore.
struct LossScaler {
  explicit LossScaler(const LossScaleConfig& settings)
      : config(settings), scale(settings.initial), hysteresis_left(settings.hysteresis) {}

  // Call once per update, after the old scale has been used to unscale the gradients.
  // Throws Error if a dynamic scale would have to fall below its minimum.
  void update(bool overflow);

  LossScaleConfig config;
  double scale;
  int64_t hysteresis_left;
  int64_t clean_updates = 0;  // since the last overflow
};

// What torch.nn.utils.clip_grad_norm_ multiplies by. A limit of 0 turns clipping off.
double clip_factor(double norm, double limit);

}  // namespace overspill
