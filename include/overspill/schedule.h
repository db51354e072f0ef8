// DeepSpeed's and GPT-NeoX's learning-rate schedules, as pure functions of the update's number.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace overspill {

enum class ScheduleType : uint8_t {
  kWarmup,
  kWarmupDecay,
  kWarmupCosine,
  kRangeTest,
  kOneCycle,
  kAnnealing,
};

struct ScheduleConfig {
  ScheduleType type = ScheduleType::kWarmup;
  std::string origin = "config";  // where it was written, for errors

  // One rate for all groups, or one for each. Empty stands for the optimizer's rates.
  std::vector<double> low{0.0};
  std::vector<double> high;

  struct Warmup {
    int64_t steps = 1000;  // 0 is no ramp
    bool linear = false;   // else logarithmic
    std::optional<int64_t> total_steps;
    double start_ratio = 0;  // the cosine schedule's bounds, as shares of `high`
    double end_ratio = 1e-4;
  } warmup;

  struct RangeTest {
    int64_t step_size = 2000;
    double step_rate = 1;
    bool staircase = false;
  } range_test;

  struct Cycle {
    int64_t up_steps = 2000;
    int64_t down_steps = 2000;
    int64_t up_stairs = 0;  // 0 is a smooth ramp
    int64_t down_stairs = 0;
    int64_t decay_steps = 0;  // 0 is no decay after the cycle
    double rate_decay = 0;
    bool momentum = true;
    double low_momentum = 0.8;
    double high_momentum = 0.9;
    double momentum_decay = 0;
  } cycle;

  // GPT-NeoX's AnnealingLR, from `high` down to `low`.
  struct Annealing {
    enum class Style : uint8_t { kConstant, kLinear, kCosine, kExponential };

    Style style = Style::kLinear;
    std::optional<int64_t> steps;  // the length, with the ramp
    double share_of_run = 1;       // gives the length from `warmup.total_steps`, without `steps`
    double warmup_share = 0.01;    // of the length
  } annealing;
};

// `update` counts applied updates from 1; a smaller number throws Error.
class Schedule {
 public:
  // `base_rates` are the optimizer's, one for each group. `total_steps` is used where the config
  // gives none. Throws ConfigError if neither does, or if a list of rates has the wrong length.
  Schedule(ScheduleConfig config, const std::vector<double>& base_rates,
           std::optional<int64_t> total_steps = std::nullopt);

  [[nodiscard]] std::vector<double> rates(int64_t update) const;

  // For each group, if the schedule sets them. Optimizers without betas ignore them.
  [[nodiscard]] std::optional<std::vector<std::pair<double, double>>> betas(int64_t update) const;

 private:
  ScheduleConfig config_;  // with one `low` and one `high` for each group
};

}  // namespace overspill
