#include "dlio/layout.h"

#include <fmt/format.h>

#include <set>

#include "dlio/support.h"
#include "overspill/size.h"

namespace overspill::dlio {
namespace {

std::string llama(int layers, int vocabulary, int hidden, int ffn, int heads, int kv_heads) {
  return fmt::format(
      "model:\n  type: transformer\n  num_layers: {}\n  transformer: {{vocab_size: {}, "
      "hidden_size: {}, ffn_hidden_size: {}, num_attention_heads: {}, num_kv_heads: {}}}\n",
      layers, vocabulary, hidden, ffn, heads, kv_heads);
}

Layout split(const std::string& model, uint64_t ranks, int tensor, int pipeline, int zero,
             int subset_of = 0) {
  Overrides overrides{fmt::format("model.parallelism={{tensor: {}, pipeline: {}, zero_stage: {}}}",
                                  tensor, pipeline, zero)};
  if (subset_of > 0) {
    overrides.emplace_back("checkpoint.mode=subset");
    overrides.push_back(fmt::format("model.parallelism.data={}", subset_of));
  }
  return {workload_from(model, overrides), ranks};
}

std::string stages(const Layout& layout) {
  std::string text;
  for (uint64_t stage = 0; stage < layout.workload().pipeline; ++stage) {
    text += fmt::format("{}-{} ", layout.layers_of(stage).first, layout.layers_of(stage).last());
  }
  return text;
}

std::string names(const Layout& layout, uint64_t rank) {
  std::string text;
  for (const PlannedFile& file : layout.files_of(rank, 2)) text += file.name + " ";
  return text;
}

constexpr const char* kExplicit =
    "model:\n  num_layers: 40\n  layer_parameters: [52583936, 209715200]\n"
    "  optimization_groups: [1009254400, 865075200, 793600]\n";

// The figures come from DLIO's own size logic.
TEST(Layout, HasDliosSizesToTheByte) {
  struct Case {
    Layout layout;
    std::optional<uint64_t> parameters;
    Load total, first, last;
  };
  const std::string b7 = llama(32, 32000, 4096, 11008, 32, 32);
  const std::string b8 = llama(32, 128256, 4096, 14336, 32, 8);
  const std::string b70 = llama(80, 128256, 8192, 28672, 128, 8);
  const std::string b405 = llama(126, 128256, 16384, 53248, 128, 8);
  const std::string t1 = llama(128, 128256, 25872, 98304, 192, 32);
  // clang-format off
  const std::vector<Case> cases{
      {split(b7, 8, 1, 1, 1), 6738415616, {13476831232, 80862953472, 9},
       {13476831232, 10107869184, 2}, {0, 10107869184, 1}},
      {split(b7, 8, 1, 1, 3), 6738415616, {13476831232, 80862953472, 16},
       {1684603904, 10107869184, 2}, {1684603904, 10107869184, 2}},
      {split(b8, 8, 1, 1, 3), 8030261248, {16060522496, 96365101056, 16},
       {2007565312, 12045637632, 2}, {2007565312, 12045637632, 2}},
      {split(b70, 64, 8, 4, 1), 69882617856, {139783700480, 838622871552, 728},
       {4499570688, 13103482368, 22}, {0, 13103482368, 1}},
      {split(b70, 64, 8, 1, 3), 69882617856, {139783700480, 838622871552, 128},
       {2184120320, 13103482368, 2}, {2184120320, 13103482368, 2}},
      {split(b405, 512, 8, 32, 1), 405853388800, {811764809728, 4870743982080, 1544},
       {3713269760, 9513171840, 6}, {0, 9513171840, 1}},
      {split(t1, 1024, 8, 64, 1), 1183035102480, {2366163292416, 14198010802176, 2072},
       {5425047936, 13865244924, 4}, {0, 13865244924, 1}},
      {split(kExplicit, 32, 4, 8, 1), std::nullopt, {10492293120, 180011827200, 224},
       {327884160, 5625369600, 7}, {327884160, 5625369600, 7}},
      {split(b70, 8, 8, 1, 3, 8), 69882617856, {17472962560, 104827858944, 16},
       {2184120320, 13103482368, 2}, {2184120320, 13103482368, 2}},
      {split(b405, 8, 8, 32, 1, 2), 405853388800, {29706158080, 76105374720, 48},
       {3713269760, 9513171840, 6}, {3713269760, 9513171840, 6}},
      {split(t1, 8, 8, 64, 1, 2), 1183035102480, {43400383488, 110921959392, 32},
       {5425047936, 13865244924, 4}, {5425047936, 13865244924, 4}},
  };
  // clang-format on
  for (const auto& [layout, parameters, total, first, last] : cases) {
    SCOPED_TRACE(total.files);
    EXPECT_EQ(layout.parameters(), parameters);
    EXPECT_EQ(layout.total(), total);
    EXPECT_EQ(layout.load_of(0), first);
    EXPECT_EQ(layout.load_of(layout.ranks() - 1), last);
  }
}

TEST(Layout, TheKeysChooseTheRuleForStages) {
  const Layout old(workload_from(kOldLayout), 32);
  EXPECT_EQ(stages(old), "0-5 6-11 12-17 18-23 24-28 29-33 34-38 39-43 ");
  EXPECT_EQ(old.total(), (Load{176 * (256 * kKiB + 256 * kMiB), 0, 176}));
  EXPECT_EQ(old.files_of(3, 1).front().name, "layer-0-1-1-3.pt");
  EXPECT_EQ(old.files_of(4, 1).front().name, "layer-6-1-1-4.pt");
  EXPECT_EQ(stages(split(kExplicit, 32, 4, 8, 1)), "1-5 6-10 11-15 16-20 21-25 26-30 31-35 36-40 ");
  EXPECT_EQ(stages(split(llama(40, 64, 64, 64, 8, 8), 32, 4, 8, 1)),
            "0-5 6-10 11-15 16-20 21-25 26-30 31-35 36-42 ");
  EXPECT_EQ(
      Layout(workload_from(kOldLayout, {"checkpoint.tensor_parallelism=1"}), 8).layers_of(7).last(),
      39U);
}

TEST(Layout, OldRuleHasDliosTotalsAndOrder) {
  Overrides sizes{"checkpoint.layer_parameters=[52583936,209715200]", "checkpoint.model_size=30102",
                  "checkpoint.optimization_groups=[1009254400,865075200,793600]"};
  const Layout layout(workload_from(kOldLayout, sizes), 32);
  EXPECT_EQ(layout.total(), (Load{11541161984 + 32 * 30102, 180011827200, 240}));
  EXPECT_TRUE(names(layout, 31).starts_with("model-1-2-31.pt optimizer-1-2-31.pt layer-39-1-2-31"));
  sizes.emplace_back("checkpoint.type=rank_zero");
  EXPECT_EQ(Layout(workload_from(kOldLayout, sizes), 32).total(), layout.load_of(0));
}

TEST(Layout, EachZeroStageHasItsWritersAndNames) {
  const std::string model = llama(2, 64, 64, 64, 8, 8);
  const auto in_step = [](std::initializer_list<const char*> stems) {
    std::string text;
    for (const char* stem : stems) text += fmt::format("global_epoch1_step2/{}_states.pt ", stem);
    return text;
  };
  EXPECT_EQ(names(split(model, 8, 2, 2, 0), 3),
            in_step({"zero_pp_rank_0_mp_rank_3_model", "zero_pp_rank_0_mp_rank_3_optim"}));
  EXPECT_EQ(names(split(model, 8, 2, 2, 0), 4), "");
  EXPECT_EQ(names(split(model, 4, 2, 1, 2), 1),
            in_step({"model_1_model", "zero_pp_rank_0_mp_rank_1_optim"}));
  EXPECT_EQ(names(split(model, 8, 2, 2, 1), 1),
            in_step({"layer_0-model_1_model", "layer_1-model_1_model",
                     "zero_pp_rank_0_mp_rank_1_optim"}));
  EXPECT_EQ(names(split(model, 4, 2, 1, 3), 3),
            in_step({"zero_pp_rank_1_mp_rank_1_model", "zero_pp_rank_1_mp_rank_1_optim"}));
}

TEST(Layout, ZeroTwoCountsOnlyTheWeightsThatAreWritten) {
  const std::string model = llama(2, 64, 64, 64, 8, 8);
  EXPECT_EQ(split(model, 4, 1, 1, 2).total().model_bytes,
            2 * *split(model, 1, 1, 1, 2).parameters());
}

TEST(Layout, ExplicitLayersInOneFileAllCount) {
  for (const int zero : {0, 1, 3}) {
    const std::vector<PlannedFile> files = split(kExplicit, 4, 4, 1, zero).files_of(0, 1);
    ASSERT_EQ(files.size(), 3U);
    EXPECT_EQ(files[1].size_bytes, uint64_t{40} * 65574784);
  }
}

// Totals and groups take short cuts, so compare them with a walk over every file of every rank.
void expect_consistent(const Layout& layout) {
  std::vector<Load> loads(layout.ranks(), {1, 1, 0});
  for (const RankGroup& group : layout.groups()) {
    for (uint64_t copy = 0; copy < group.copies; ++copy) {
      for (uint64_t rank = group.ranks.first; rank <= group.ranks.last(); ++rank) {
        loads.at(rank + copy * layout.ranks_per_replica()) = group.load;
      }
    }
  }
  std::set<std::string> seen;
  uint64_t bytes = 0;
  for (uint64_t rank = 0; rank < layout.ranks(); ++rank) {
    EXPECT_EQ(loads[rank], layout.load_of(rank));
    for (const PlannedFile& file : layout.files_of(rank, 1)) {
      EXPECT_TRUE(seen.insert(file.name).second) << file.name;
      bytes += file.size_bytes;
    }
  }
  EXPECT_EQ(seen.size(), layout.total().files);
  EXPECT_EQ(bytes, layout.total().bytes());
}

TEST(Layout, GroupsAndTotalsAgreeWithTheFiles) {
  for (const std::string& model : {llama(7, 101, 50, 77, 4, 2), std::string(kExplicit)}) {
    for (const int zero : {0, 1, 2, 3}) {
      for (const int pipeline : {1, zero == 3 ? 1 : 3}) {
        expect_consistent(split(model, 18, 2, pipeline, zero));
        for (const int ranks : {1, 3, 7}) {
          expect_consistent(split(model, ranks, 2, pipeline, zero, 4));
        }
      }
    }
  }
  for (const char* change : {"checkpoint.type=rank_zero", "checkpoint.pipeline_parallelism=1",
                             "checkpoint.tensor_parallelism=1", "checkpoint.model_size=1"}) {
    expect_consistent(Layout(workload_from(kOldLayout, {change}), 96));
  }
}

TEST(Layout, RefusesRanksThatDoNotFitAndSizesThatOverflow) {
  const std::string model = llama(8, 64, 64, 64, 8, 8);
  expect_error([&] { split(model, 12, 4, 2, 1); }, "not a multiple of 8");
  expect_error([&] { split(model, 4, 4, 2, 1); }, "Use 8 or 16 ranks");
  expect_error([&] { split(model, 0, 1, 1, 1); }, "There are 0 ranks");
  expect_error([&] { split(model, 17, 4, 2, 1, 2); }, "no subset of a job of 16");
  expect_error([] { Layout(workload_from(kOldLayout), 48); }, "not a multiple of 32");
  expect_error([] { Layout(workload_from("model: {type: transformer}"), 1); }, "is empty");
  for (const char* huge : {"model.transformer.hidden_size=4294967296",
                           "model.layer_parameters=4e15", "model.optimization_groups=[4e15]"}) {
    const Overrides overrides{huge, "model.parallelism.zero_stage=3"};
    expect_error([&] { Layout(workload_from(model, overrides), 4096); }, "4 EiB");
  }
}

}  // namespace
}  // namespace overspill::dlio
