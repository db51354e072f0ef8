#include "overspill/schedule.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "overspill/error.h"

namespace overspill {
namespace {

constexpr double kCycleBeta2 = 0.99;
constexpr double kHalvingExponent = -0.693;  // with GPT-NeoX's digits

double ratio(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

int64_t updates_before(int64_t update) {
  if (update < 1) throw Error(fmt::format("Updates are counted from 1, but got {}.", update));
  return update - 1;
}

std::vector<double> per_group(const std::vector<double>& rates, const std::vector<double>& base,
                              const std::string& origin) {
  if (rates.empty()) return base;
  if (rates.size() != 1 && rates.size() != base.size()) {
    throw ConfigError(fmt::format(
        "{}: scheduler.params lists {} rates, but the optimizer's parameter groups number {}. "
        "Give one rate, or one for each group.",
        origin, rates.size(), base.size()));
  }
  std::vector<double> result = rates;
  result.resize(base.size(), rates.front());
  return result;
}

double warmup_rate(const ScheduleConfig& config, int64_t done, double low, double high) {
  const ScheduleConfig::Warmup& warmup = config.warmup;
  const bool cosine = config.type == ScheduleType::kWarmupCosine;
  // DeepSpeed's counter starts at -1, so its ramp begins only with the second update, and has at
  // least two steps. DeepSpeed refuses a length of 0, which here starts at the peak.
  const bool ramps = warmup.steps > 0;
  const int64_t index = ramps ? done - 1 : done;
  if (index < 0) return cosine ? 0 : low;

  const int64_t steps = ramps ? std::max<int64_t>(2, warmup.steps) : 0;
  if (index < steps) {
    const double ramp = warmup.linear ? ratio(index, steps) : std::log(done) / std::log(steps);
    return cosine ? high * std::lerp(warmup.start_ratio, 1.0, ramp) : std::lerp(low, high, ramp);
  }
  if (config.type == ScheduleType::kWarmup) return high;

  const int64_t total = warmup.total_steps.value_or(0);
  const int64_t span = std::max<int64_t>(1, total - steps);
  if (!cosine) return std::lerp(low, high, std::max(0.0, ratio(total - index, span)));
  const double angle = std::numbers::pi * std::min(1.0, ratio(done - steps, span));
  return high * std::lerp(warmup.end_ratio, 1.0, (1 + std::cos(angle)) / 2);
}

double annealing_rate(const ScheduleConfig::Annealing& annealing, int64_t updates_done, double low,
                      double high) {
  using enum ScheduleConfig::Annealing::Style;
  const auto done = static_cast<double>(updates_done);
  const auto length = static_cast<double>(annealing.steps.value_or(1));
  const double ramp = annealing.warmup_share * length;
  // In GPT-NeoX a ramp of less than one update overshoots the peak many times over.
  if (ramp > 0 && done <= ramp) return high * std::min(1.0, std::max(1.0, done) / ramp);

  // As in GPT-NeoX, this goes on past 1.
  const double progress = length > ramp ? (done - ramp) / (length - ramp) : 1;
  double value = high;
  switch (annealing.style) {
    case kConstant:
      break;
    case kLinear:
      value *= 1 - progress;
      break;
    case kCosine:
      value = std::lerp(low, high, (1 + std::cos(std::numbers::pi * progress)) / 2);
      break;
    case kExponential:
      value *= std::exp(kHalvingExponent * progress);
      break;
  }
  return std::max(value, low);
}

int64_t annealing_length(const ScheduleConfig& config) {
  const ScheduleConfig::Annealing& annealing = config.annealing;
  if (annealing.steps) return std::max<int64_t>(1, *annealing.steps);
  const int64_t total = config.warmup.total_steps.value_or(0);
  if (total < 1) {
    throw ConfigError(
        fmt::format("{}: GPT-NeoX's schedule needs the length of the run, which is not known. Set "
                    "lr_decay_iters to the number of updates.",
                    config.origin));
  }
  return static_cast<int64_t>(std::max(1.0, static_cast<double>(total) * annealing.share_of_run));
}

double range_test_rate(const ScheduleConfig::RangeTest& test, int64_t done, double low) {
  const double steps = ratio(done, test.step_size);
  return low * (1 + (test.step_rate * (test.staircase ? std::floor(steps) : steps)));
}

struct CyclePosition {
  double height;  // 0 at both ends of the cycle and after it, 1 at the peak
  double decays;  // decay periods since the cycle ended
};

CyclePosition position(const ScheduleConfig::Cycle& cycle, int64_t done) {
  const int64_t left = cycle.up_steps + cycle.down_steps - done;
  if (left < 0) {
    return {.height = 0, .decays = cycle.decay_steps == 0 ? 0 : ratio(-left, cycle.decay_steps)};
  }
  const bool rising = done <= cycle.up_steps;
  const double height = rising ? ratio(done, cycle.up_steps) : ratio(left, cycle.down_steps);
  const auto stairs = static_cast<double>(rising ? cycle.up_stairs : cycle.down_stairs);
  return {.height = stairs > 0 ? std::floor(height * stairs) / stairs : height, .decays = 0};
}

double rate(const ScheduleConfig& config, int64_t done, double low, double high) {
  if (config.type == ScheduleType::kRangeTest) return range_test_rate(config.range_test, done, low);
  if (config.type == ScheduleType::kAnnealing) {
    return annealing_rate(config.annealing, done, low, high);
  }
  if (config.type != ScheduleType::kOneCycle) return warmup_rate(config, done, low, high);
  const CyclePosition at = position(config.cycle, done);
  return std::lerp(low, high, at.height) / (1 + (config.cycle.rate_decay * at.decays));
}

}  // namespace

Schedule::Schedule(ScheduleConfig config, const std::vector<double>& base_rates,
                   std::optional<int64_t> total_steps)
    : config_(std::move(config)) {
  config_.low = per_group(config_.low, base_rates, config_.origin);
  config_.high = per_group(config_.high, base_rates, config_.origin);
  std::optional<int64_t>& total = config_.warmup.total_steps;
  if (!total) total = total_steps;
  if (config_.type == ScheduleType::kAnnealing) config_.annealing.steps = annealing_length(config_);
  const bool decays =
      config_.type == ScheduleType::kWarmupDecay || config_.type == ScheduleType::kWarmupCosine;
  if (decays && total.value_or(0) < 1) {
    throw ConfigError(fmt::format(
        R"({}: scheduler.params.total_num_steps is missing or "auto", and the length of the run )"
        "is not known. Set it to the number of updates.",
        config_.origin));
  }
}

std::vector<double> Schedule::rates(int64_t update) const {
  const int64_t done = updates_before(update);
  std::vector<double> result(config_.low.size());
  std::ranges::transform(config_.low, config_.high, result.begin(),
                         [&](double low, double high) { return rate(config_, done, low, high); });
  return result;
}

std::optional<std::vector<std::pair<double, double>>> Schedule::betas(int64_t update) const {
  const int64_t done = updates_before(update);
  const ScheduleConfig::Cycle& cycle = config_.cycle;
  if (config_.type != ScheduleType::kOneCycle || !cycle.momentum) return std::nullopt;
  // DeepSpeed starts at the low momentum, then jumps to the curve that falls from the high one.
  double beta1 = cycle.low_momentum;
  if (done > 0) {
    const CyclePosition at = position(cycle, done);
    beta1 = std::lerp(cycle.high_momentum, cycle.low_momentum, at.height) *
            (1 + (cycle.momentum_decay * at.decays));
  }
  return std::vector(config_.low.size(), std::pair(beta1, kCycleBeta2));
}

}  // namespace overspill
