#include "overspill/loss_scaler.h"

#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "overspill/error.h"

namespace overspill {
namespace {

using Scales = std::vector<double>;

// The scale after each update: "x" overflows and "." is clean.
Scales run(const LossScaleConfig& config, std::string_view updates) {
  LossScaler scaler(config);
  Scales scales;
  for (const char update : updates) {
    scaler.update(update == 'x');
    scales.push_back(scaler.scale);
  }
  return scales;
}

TEST(LossScaler, FirstDoublesOneUpdateAfterTheWindow) {
  EXPECT_EQ(run({.dynamic = true, .initial = 8, .window = 2}, "......"),
            (Scales{8, 8, 16, 16, 32, 32}));
  EXPECT_EQ(run({.dynamic = true, .initial = 8, .window = 1}, "..."), (Scales{8, 16, 32}));
}

TEST(LossScaler, AnOverflowRestartsTheWindow) {
  EXPECT_EQ(run({.dynamic = true, .initial = 8, .window = 2}, "..x..."),
            (Scales{8, 8, 8, 8, 8, 16}));
}

TEST(LossScaler, HysteresisIsRefilledByDoubling) {
  EXPECT_EQ(run({.dynamic = true, .initial = 8, .window = 2}, "x.xx...xx"),
            (Scales{8, 8, 4, 2, 2, 2, 4, 4, 2}));
}

TEST(LossScaler, ConsecutiveHysteresisIsRefilledByAnyCleanUpdate) {
  EXPECT_EQ(run({.dynamic = true, .initial = 8, .consecutive_hysteresis = true}, "x.x.xx"),
            (Scales{8, 8, 8, 8, 8, 4}));
}

TEST(LossScaler, AFixedScaleStays) {
  EXPECT_EQ(run({.initial = 1, .window = 1}, "xxx..."), Scales(6, 1));
}

TEST(LossScaler, OverflowAtTheMinimumIsAnError) {
  const LossScaleConfig config{.dynamic = true, .initial = 8, .minimum = 3, .hysteresis = 1};
  EXPECT_EQ(run(config, "xx"), (Scales{4, 3}));
  EXPECT_THROW(run(config, "xxx"), Error);
}

TEST(LossScaler, StaysAboveZeroAndFinite) {
  const LossScaleConfig config{.dynamic = true, .minimum = 0, .window = 1, .hysteresis = 1};
  EXPECT_EQ(run(config, std::string(24, 'x')).back(), 0x1p-24);
  EXPECT_THROW(run(config, std::string(25, 'x')), Error);
  EXPECT_EQ(run(config, std::string(2000, '.')).back(), 0x1p127);
}

TEST(ClipFactor, IsPyTorchs) {
  EXPECT_EQ(clip_factor(4, 2), 2 / 4.000001);
  EXPECT_EQ(clip_factor(1, 2), 1);
  EXPECT_EQ(clip_factor(0, 2), 1);
  EXPECT_EQ(clip_factor(1e9, 0), 1);
  EXPECT_EQ(clip_factor(INFINITY, 1), 0);
  EXPECT_TRUE(std::isnan(clip_factor(NAN, 1)));
}

}  // namespace
}  // namespace overspill
