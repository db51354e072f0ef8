#include "overspill/optimizer.h"

#include <gtest/gtest.h>

#include <cfenv>
#include <cfloat>
#include <random>

#include "optim/reference.h"
#include "optim/update.h"
#include "overspill/error.h"

namespace overspill {
namespace {

using enum DType;

constexpr std::array<std::pair<DType, DType>, 6> kTypePairs{{{kFloat32, kFloat32},
                                                             {kFloat64, kFloat64},
                                                             {kBFloat16, kBFloat16},
                                                             {kBFloat16, kFloat32},
                                                             {kFloat16, kFloat16},
                                                             {kFloat16, kFloat32}}};

// Every option, with values large enough that ignoring one shows.
const std::array<UpdateRule, 14> kRules{{
    {.algorithm = "AdamW"},
    {.algorithm = "AdamW",
     .gradient_scale = 0.3,
     .lr = 0.1,
     .weight_decay = 0.2,
     .options = {{"eps", 0.01}}},
    {.algorithm = "AdamW",
     .lr = 0.1,
     .maximize = true,
     .options = {{"betas", {0.9, 0.5}}, {"amsgrad", true}}},
    {.algorithm = "Adam",
     .lr = 0.1,
     .weight_decay = 0.2,
     .maximize = true,
     .options = {{"eps", 0.01}}},
    {.algorithm = "Adam",
     .lr = 0.1,
     .options = {{"betas", {0.3, 0.8}}, {"bias_correction", false}}},
    {.algorithm = "Adam", .lr = 0.1, .options = {{"betas", {0, 0.5}}, {"amsgrad", true}}},
    {.algorithm = "SGD", .gradient_scale = 0.3, .lr = 0.1},
    {.algorithm = "SGD", .lr = 0.1, .weight_decay = 0.2, .maximize = true},
    {.algorithm = "SGD", .lr = 0.1, .options = {{"momentum", 0.9}, {"dampening", 0.3}}},
    {.algorithm = "SGD",
     .lr = 0.1,
     .weight_decay = 0.2,
     .options = {{"momentum", 0.8}, {"nesterov", true}}},
    {.algorithm = "Lion", .lr = 0.1, .options = {{"betas", {0.9, 0.99}}}},
    {.algorithm = "Lion",
     .lr = 0.1,
     .weight_decay = 0.2,
     .maximize = true,
     .options = {{"betas", {0.9, 0.6}}}},
    {.algorithm = "Adagrad", .lr = 0.1, .options = {{"eps", 1e-10}}},
    {.algorithm = "Adagrad",
     .lr = 0.1,
     .weight_decay = 0.2,
     .options = {{"eps", 0.1}, {"lr_decay", 0.5}}},
}};

// With a weight of zero, the master becomes the gradient.
const UpdateRule kAddGradient{.algorithm = "SGD", .lr = -1};

void randomize(Array& array, size_t count, std::mt19937& random) {
  std::uniform_real_distribution<double> uniform(-1, 1);
  for (size_t i = 0; i < count; ++i) array.set_roughly(i, uniform(random));
}

Tensor split(DType type, const std::vector<float>& masters) {
  Tensor tensor(type, kFloat32, masters.size());
  std::ranges::copy(masters, &tensor.gradient.at<float>(0));
  tensor.update(kAddGradient);
  return tensor;
}

// Four steps, each checked from the state that the kernel itself left.
void check_steps(UpdateRule rule, Tensor tensor, std::mt19937& random) {
  const double tolerance = 8 * (tensor.weight_type == kFloat64 ? DBL_EPSILON : FLT_EPSILON);
  randomize(tensor.weight, tensor.count, random);
  for (rule.step = 1; rule.step <= 4; ++rule.step) {
    randomize(tensor.gradient, tensor.count, random);
    std::vector<Reference> expected(tensor.count);
    for (size_t i = 0; i < tensor.count; ++i) {
      expected[i].weight = tensor.master(i);
      for (size_t k = 0; k < kMaxMoments; ++k) expected[i].moments[k] = tensor.moments[k].get(i);
      expected[i].update(rule, tensor.gradient.get(i));
    }
    tensor.update(rule);
    for (size_t i = 0; i < tensor.count; ++i) {
      ASSERT_NEAR(tensor.master(i), expected[i].weight, tolerance) << "element " << i;
      for (size_t k = 0; k < kMaxMoments; ++k) {
        ASSERT_NEAR(tensor.moments[k].get(i), expected[i].moments[k], tolerance) << "moment " << k;
      }
    }
  }
}

class Kernels : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    use_simd_target(GetParam());
    ASSERT_EQ(simd_target(), GetParam());
  }
  void TearDown() override { use_simd_target(""); }

  template <typename Check>
  static void for_each_rule_and_type(Check check) {
    for (size_t index = 0; index < kRules.size(); ++index) {
      for (const auto& [weights, gradients] : kTypePairs) {
        SCOPED_TRACE(testing::Message()
                     << "rule " << index << ", types " << static_cast<int>(weights) << " and "
                     << static_cast<int>(gradients));
        check(kRules[index], weights, gradients);
      }
    }
  }

  std::mt19937 random_{1};
};

INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(simd_targets()),
                         [](const auto& test) { return test.param; });

TEST_P(Kernels, AgreeWithTheFormulasAtAnyLength) {
  for_each_rule_and_type([&](const UpdateRule& rule, DType weights, DType gradients) {
    for (const size_t count : {0, 1, 7, 63, 64, 65, 211}) {
      check_steps(rule, Tensor(weights, gradients, count), random_);
    }
  });
}

TEST_P(Kernels, GiveTheSameBitsHoweverATensorIsCut) {
  for_each_rule_and_type([&](UpdateRule rule, DType weights, DType gradients) {
    Tensor whole(weights, gradients, 333);
    randomize(whole.weight, whole.count, random_);
    randomize(whole.gradient, whole.count, random_);
    Tensor cut = whole;
    for (rule.step = 1; rule.step <= 3; ++rule.step) {
      whole.update(rule);
      size_t first = 0;
      for (const size_t count : {1, 130, 3, 64, 135}) {
        cut.update(rule, first, count);
        first += count;
      }
    }
    EXPECT_TRUE(cut == whole);
  });
}

// A copy of a split master's format is not known to the loops, so it takes any new format's path.
TEST_P(Kernels, GiveTheSameBitsThroughAFormatsDecodeAndEncode) {
  for_each_rule_and_type([&](UpdateRule rule, DType weights, DType gradients) {
    if (!remainder_type(weights)) return;
    const Format master = find_format(weights == kBFloat16 ? "bf16_master" : "fp16_master");
    Tensor fused(weights, gradients, kTileElements + 70);
    randomize(fused.weight, fused.count, random_);
    randomize(fused.gradient, fused.count, random_);
    Tensor decoded = fused;
    std::vector<UpdateOperand> operands;
    const auto add = [&](std::string_view name, const Format& format, Array& array) {
      auto* data = static_cast<std::byte*>(array.data());
      operands.push_back({name, &format, {data, format.size_bytes(fused.count)}});
    };
    add(kGradientOperand, plain_format(gradients), decoded.gradient);
    add(kRemainderOperand, master, decoded.remainder);
    add(kWeightOperand, plain_format(weights), decoded.weight);
    for (size_t k = moment_count(rule); k-- > 0;) {  // operands go by name, in any order
      add(state_operands(rule)[k].name, plain_format(kFloat32), decoded.moments[k]);
    }
    for (rule.step = 1; rule.step <= 2; ++rule.step) {
      fused.update(rule);
      run_update(rule, operands, decoded.count);
    }
    EXPECT_TRUE(decoded == fused);
  });
}

TEST_P(Kernels, ANanGradientSpoilsItsOwnElementOnly) {
  for_each_rule_and_type([&](const UpdateRule& rule, DType weights, DType gradients) {
    Tensor tensor(weights, gradients, 70);
    randomize(tensor.gradient, tensor.count, random_);
    for (const size_t i : {5, 68})
      std::memset(tensor.gradient.data(i), 0xFF, element_bytes(gradients));
    tensor.update(rule);
    for (size_t i = 0; i < tensor.count; ++i) {
      ASSERT_EQ(std::isnan(tensor.weight.get(i)), i == 5 || i == 68) << i;
      for (size_t k = 0; k < moment_count(rule); ++k) {
        ASSERT_EQ(std::isnan(tensor.moments[k].get(i)), i == 5 || i == 68) << i;
      }
    }
  });
}

TEST_P(Kernels, ZeroGradientsMoveNothing) {
  for_each_rule_and_type([&](UpdateRule rule, DType weights, DType gradients) {
    rule.weight_decay = 0;
    Tensor tensor(weights, gradients, 70);
    randomize(tensor.weight, tensor.count, random_);
    if (weights == kFloat32) tensor.weight.at<float>(3) = -INFINITY;  // as in a learned mask
    const Array before = tensor.weight;
    tensor.update(rule);
    EXPECT_TRUE(tensor.weight == before);
  });
}

TEST_P(Kernels, EverySixteenBitWeightSurvivesAnUpdateOfZero) {
  for (const DType type : {kBFloat16, kFloat16}) {
    Tensor tensor(type, type, 65536);
    for (size_t i = 0; i < tensor.count; ++i) tensor.weight.at<uint16_t>(i) = i;
    Tensor before = tensor;
    tensor.update({.algorithm = "Lion"});  // which keeps subnormals
    EXPECT_TRUE(tensor.remainder == before.remainder);
    for (size_t i = 0; i < tensor.count; ++i) {
      if (std::isnan(before.weight.get(i))) {
        ASSERT_TRUE(std::isnan(tensor.weight.get(i))) << i;
      } else {
        ASSERT_EQ(tensor.weight.at<uint16_t>(i), i);
      }
    }
  }
}

TEST_P(Kernels, EverySixteenBitGradientIsReadExactly) {
  for (const DType type : {kBFloat16, kFloat16}) {
    Tensor tensor(type, type, 65536);
    for (size_t i = 0; i < tensor.count; ++i) tensor.gradient.at<uint16_t>(i) = i;
    tensor.update({.algorithm = "Lion",
                   .options = {{"betas", {0.9, 0}}}});  // the moment becomes the gradient
    for (size_t i = 0; i < tensor.count; ++i) {
      const double read = tensor.moments[0].get(i);
      const double expected = tensor.gradient.get(i);
      ASSERT_TRUE(read == expected || (std::isnan(read) && std::isnan(expected))) << i;
    }
  }
}

// Every tie between two neighbours of either sign, and the fp32 values on both sides of it.
TEST_P(Kernels, RoundToNearestAndKeepTheMasterExactly) {
  for (const DType type : {kBFloat16, kFloat16}) {
    const bool half = type == kFloat16;
    const auto value = half ? from_float16 : from_bfloat16;
    std::vector<float> masters;
    std::vector<uint16_t> expected;
    for (const uint16_t sign : {0, 0x8000}) {
      for (uint16_t low = sign | (half ? 0 : 0x80); std::isfinite(value(low + 1)); ++low) {
        const auto tie = static_cast<float>((double{value(low)} + value(low + 1)) / 2);
        masters.insert(masters.end(),
                       {std::nextafter(tie, value(low)), tie, std::nextafter(tie, value(low + 1))});
        const uint16_t high = low + 1;
        expected.insert(expected.end(), {low, half && low % 2 == 0 ? low : high, high});
      }
    }
    Tensor tensor = split(type, masters);
    const Tensor stored = tensor;
    for (size_t i = 0; i < tensor.count; ++i) {
      ASSERT_EQ(tensor.weight.at<uint16_t>(i), expected[i]) << std::hexfloat << masters[i];
      ASSERT_EQ(tensor.master(i), masters[i]);
    }
    tensor.update({.algorithm = "SGD", .gradient_scale = 0});
    EXPECT_TRUE(tensor == stored) << "the masters did not load as they were stored";
  }
}

TEST_P(Kernels, Float16OverflowsToInfinityWithNoRemainder) {
  Tensor tensor = split(kFloat16, {65519.996F, 65520, -65520, 1e6, FLT_MAX, INFINITY, -INFINITY});
  EXPECT_EQ(tensor.weight.get(0), 65504);
  EXPECT_EQ(tensor.master(0), 65519.996F);
  for (size_t i = 1; i < tensor.count; ++i) {
    EXPECT_EQ(tensor.weight.get(i), std::copysign(INFINITY, tensor.gradient.get(i)));
    EXPECT_EQ(tensor.remainder.at<uint32_t>(i), 0);
  }
}

TEST_P(Kernels, BFloat16KeepsTheLargestMasters) {
  Tensor tensor = split(kBFloat16, {FLT_MAX, -FLT_MAX, INFINITY, -INFINITY});
  for (size_t i = 0; i < tensor.count; ++i) {
    EXPECT_EQ(tensor.weight.get(i), std::copysign(INFINITY, tensor.gradient.get(i)));
    EXPECT_EQ(tensor.master(i), tensor.gradient.get(i));
  }
}

TEST_P(Kernels, NanStaysNanWhateverItsPayload) {
  std::vector<float> masters;
  for (const uint32_t bits : {0x7FFFFFFFU, 0xFFFFFFFFU, 0x7FFF8000U, 0x7F800001U, 0xFFC00000U}) {
    masters.push_back(std::bit_cast<float>(bits));
  }
  for (const DType type : {kBFloat16, kFloat16}) {
    Tensor tensor = split(type, masters);
    for (size_t i = 0; i < tensor.count; ++i) {
      EXPECT_TRUE(std::isnan(tensor.weight.get(i)) && std::isnan(tensor.master(i))) << i;
    }
  }
}

TEST_P(Kernels, SubnormalsAreFlushedOnlyWhereTheyCannotMatter) {
  const auto after = [](const UpdateRule& rule) {
    Tensor tensor(kFloat32, kFloat32, 1);
    tensor.moments[0].at<float>(0) = tensor.moments[1].at<float>(0) = FLT_MIN / 4;
    tensor.update(rule);
    return tensor;
  };
  EXPECT_EQ(after({.algorithm = "Lion", .lr = 1}).master(0), -1);
  EXPECT_NEAR(after({.lr = 1, .options = {{"eps", 0}, {"bias_correction", false}}}).master(0),
              -4.88e-20, 1e-22);
#ifdef __SSE2__
  EXPECT_EQ(after({}).moments[0].get(0), 0);
#endif
}

#if defined(__SSE2__) || defined(__aarch64__)
TEST_P(Kernels, NeitherUseNorChangeTheCallersFloatMode) {
  Tensor plain(kFloat32, kFloat32, 100);
  randomize(plain.gradient, plain.count, random_);
  Tensor other = plain;
  plain.update({});
  std::fesetround(FE_UPWARD);
  other.update({});
  volatile float tiny = FLT_MIN;
  tiny = tiny / 4;
  volatile float sum = 1 + tiny;  // rounds up only if the subnormal and the mode both survive
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(other == plain);
  EXPECT_GT(float{sum}, 1);
}
#endif

TEST_P(Kernels, SumSquaresInDouble) {
  for (const DType type : {kBFloat16, kFloat16, kFloat32, kFloat64}) {
    for (const size_t count : {0, 1, 63, 64, 65, 1001}) {
      Array array(type, count);
      randomize(array, count, random_);
      double expected = 0;
      for (size_t i = 0; i < count; ++i) expected += array.get(i) * array.get(i);
      EXPECT_NEAR(sum_of_squares(type, array.data(), count), expected, expected * 1e-13);
    }
  }
  const std::vector<float> largest(65, FLT_MAX);
  EXPECT_DOUBLE_EQ(sum_of_squares(kFloat32, largest.data(), 65), 65.0 * FLT_MAX * FLT_MAX);
}

TEST_P(Kernels, SumOfSquaresSeesOneBadElementAnywhere) {
  const std::array<std::pair<DType, uint16_t>, 4> cases{
      {{kFloat16, 0xFC00}, {kFloat16, 0x7C01}, {kBFloat16, 0x7F80}, {kBFloat16, 0xFFC0}}};
  for (const auto& [type, bad] : cases) {
    for (size_t i = 0; i < 70; ++i) {
      Array array(type, 70);
      array.at<uint16_t>(i) = bad;
      ASSERT_FALSE(std::isfinite(sum_of_squares(type, array.data(), 70))) << bad << " at " << i;
    }
  }
}

TEST(Optimizer, CountsMoments) {
  EXPECT_EQ(moment_count({.algorithm = "AdamW"}), 2);
  EXPECT_EQ(moment_count({.algorithm = "Adam", .options = {{"amsgrad", true}}}), 3);
  EXPECT_EQ(moment_count({.algorithm = "SGD"}), 0);
  EXPECT_EQ(moment_count({.algorithm = "SGD", .options = {{"momentum", 0.9}}}), 1);
  EXPECT_EQ(moment_count({.algorithm = "Lion"}), 1);
  EXPECT_EQ(moment_count({.algorithm = "Adagrad"}), 1);
}

TEST(Optimizer, RefusesBadArguments) {
  EXPECT_THROW(Tensor(kByte, kByte, 1).update({}), Error);
  EXPECT_THROW(Tensor(kFloat32, kBFloat16, 1).update({}), Error);
  EXPECT_THROW(Tensor(kFloat64, kFloat32, 1).update({}), Error);
  EXPECT_THROW(Tensor(kBFloat16, kFloat16, 1).update({}), Error);
  EXPECT_THROW(Tensor(kFloat32, kFloat32, 1).update({.step = 0}), Error);
  EXPECT_THROW(Tensor(kFloat32, kFloat32, 1).update({.algorithm = "Lamb"}), Error);
  for (const char* name : {"momentum", "lr", "decoupled_weight_decay"}) {  // AdamW ignores each
    EXPECT_THROW(Tensor(kFloat32, kFloat32, 1).update({.options = {{name, 0}}}), Error) << name;
  }
  float value = 0;
  EXPECT_THROW(apply_update({}, {.count = 1, .weight = &value, .gradient = &value}), Error);
  EXPECT_NO_THROW(apply_update({}, {}));
  EXPECT_THROW(sum_of_squares(kByte, &value, 1), Error);
}

TEST(Optimizer, UsesTheBestTargetUnlessToldOtherwise) {
  const std::vector<std::string> targets = simd_targets();
  use_simd_target(targets.back());
  EXPECT_EQ(simd_targets(), targets);
  EXPECT_THROW(use_simd_target("MMX"), ConfigError);
  EXPECT_EQ(simd_target(), targets.back());
  use_simd_target("");
  EXPECT_EQ(simd_target(), targets.front());
}

}  // namespace
}  // namespace overspill
