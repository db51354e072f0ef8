#include "overspill/schedule.h"

#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "overspill/error.h"

namespace overspill {
namespace {

using enum ScheduleType;

// `expected` is in units of 1e-3, from update 1.
void expect_rates(const ScheduleConfig& config, const std::vector<double>& expected) {
  const Schedule schedule(config, {1e-3});
  int64_t update = 0;
  for (const double rate : expected) {
    ++update;
    EXPECT_NEAR(schedule.rates(update).at(0) * 1e3, rate, 1e-9) << "update " << update;
  }
}

ScheduleConfig make(ScheduleType type, bool linear = false) {
  ScheduleConfig config;
  config.type = type;
  config.low = {1e-4};
  config.warmup = {
      .steps = 4, .linear = linear, .total_steps = 8, .start_ratio = 0.1, .end_ratio = 0.01};
  config.cycle.up_steps = 3;
  config.cycle.down_steps = 2;
  return config;
}

// These rates are what DeepSpeed 0.19.6's classes give.
TEST(Schedule, WarmupSchedulesMatchDeepSpeed) {
  expect_rates(make(kWarmup), {.1, .1, .55, .813233125, 1, 1, 1, 1, 1, 1});
  expect_rates(make(kWarmup, true), {.1, .1, .325, .55, .775, 1, 1, 1, 1, 1});
  expect_rates(make(kWarmupDecay), {.1, .1, .55, .813233125, 1, 1, .775, .55, .325, .1, .1});
  expect_rates(make(kWarmupDecay, true), {.1, .1, .325, .55, .775, 1, .775, .55, .325, .1, .1});
  expect_rates(make(kWarmupCosine),
               {0, .1, .55, .813233125, 1, .855017857, .505, .154982143, .01, .01, .01});
  expect_rates(make(kWarmupCosine, true),
               {0, .1, .325, .55, .775, .855017857, .505, .154982143, .01, .01, .01});
}

TEST(Schedule, WarmupTakesAtLeastTwoStepsAndMayOutlastTheRun) {
  ScheduleConfig config = make(kWarmupDecay, true);
  config.warmup.steps = 1;
  config.warmup.total_steps = 1;
  expect_rates(config, {.1, .1, .55, .1, .1});
}

TEST(Schedule, NoWarmupStartsAtThePeak) {
  const auto without_ramp = [](ScheduleType type) {
    ScheduleConfig config = make(type, true);
    config.warmup.steps = 0;
    config.warmup.total_steps = 2;
    return config;
  };
  expect_rates(without_ramp(kWarmup), {1, 1, 1});
  expect_rates(without_ramp(kWarmupDecay), {1, .55, .1, .1});
  expect_rates(without_ramp(kWarmupCosine), {1, .505, .01, .01});
}

TEST(Schedule, RangeTest) {
  ScheduleConfig config = make(kRangeTest);
  config.low = {1e-3};
  config.range_test.step_size = 2;
  expect_rates(config, {1, 1.5, 2});
  config.range_test = {.step_size = 2, .step_rate = 3, .staircase = true};
  expect_rates(config, {1, 1, 4, 4, 7});
}

TEST(Schedule, OneCycleRates) {
  ScheduleConfig config = make(kOneCycle);
  config.cycle.rate_decay = 2;
  expect_rates(config, {.1, .4, .7, 1, .55, .1, .1, .1});
  config.cycle.decay_steps = 2;
  expect_rates(config, {.1, .4, .7, 1, .55, .1, .1 / 2, .1 / 3});
  config.cycle.up_stairs = 2;
  config.cycle.down_stairs = 1;
  expect_rates(config, {.1, .1, .55, 1, .1, .1});
  config.cycle.down_steps = 0;
  expect_rates(config, {.1, .1, .55, 1, .1 / 2});
}

TEST(Schedule, OnlyOneCycleSetsBetas) {
  ScheduleConfig config = make(kOneCycle);
  config.cycle.low_momentum = .6;
  config.cycle.decay_steps = 2;
  config.cycle.momentum_decay = .1;
  const Schedule schedule(config, {1, 1});
  int64_t update = 0;
  for (const double beta1 : {.6, .8, .7, .6, .75, .9, .945}) {
    const auto betas = schedule.betas(++update).value_or(std::vector<std::pair<double, double>>());
    ASSERT_EQ(betas.size(), 2);
    EXPECT_NEAR(betas.back().first, beta1, 1e-12) << "update " << update;
    EXPECT_EQ(betas.back().second, .99);
  }
  config.cycle.momentum = false;
  EXPECT_FALSE(Schedule(config, {1}).betas(1));
  EXPECT_FALSE(Schedule(make(kWarmup), {1}).betas(1));
}

TEST(Schedule, EachGroupHasItsRate) {
  ScheduleConfig config = make(kWarmup);
  EXPECT_EQ(Schedule(config, {1, 2}).rates(9), (std::vector<double>{1, 2}));
  config.high = {3};
  EXPECT_EQ(Schedule(config, {1, 2}).rates(9), (std::vector<double>{3, 3}));
  config.high = {3, 4};
  EXPECT_EQ(Schedule(config, {1, 2}).rates(9), (std::vector<double>{3, 4}));
  EXPECT_THROW(Schedule(config, {1, 2, 3}), ConfigError);
  EXPECT_THROW((void)Schedule(config, {1, 2}).rates(0), Error);
}

TEST(Schedule, TheCallerFillsOnlyAMissingTotal) {
  ScheduleConfig config = make(kWarmupDecay);
  const std::vector<double> rates = Schedule(config, {1}).rates(7);
  EXPECT_EQ(Schedule(config, {1}, 100).rates(7), rates);
  config.warmup.total_steps.reset();
  EXPECT_EQ(Schedule(config, {1}, 8).rates(7), rates);
  EXPECT_THROW(Schedule(config, {1}), ConfigError);
}

}  // namespace
}  // namespace overspill
