// What the keys mean.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "config/keys.h"
#include "config/support.h"
#include "overspill/size.h"

namespace overspill {
namespace {

using Strings = std::vector<std::string>;
using Cases = std::initializer_list<std::pair<const char*, const char*>>;

// "a.b" and "1" give "{a: {b: 1}}".
std::string nested(std::string_view path, const std::string& value) {
  const size_t dot = path.find('.');
  const std::string inner = dot == std::string::npos ? value : nested(path.substr(dot + 1), value);
  return "{" + std::string(path.substr(0, dot)) + ": " + inner + "}";
}

UpdateRule rule_of(const std::string& block) {
  const Config config = config_from_json(nested("optimizer", block));
  EXPECT_TRUE(config.optimizer);
  return config.optimizer.value_or(OptimizerConfig()).rule;
}

ScheduleConfig schedule_of(const std::string& block) {
  const Config config = config_from_json(nested("scheduler", block));
  EXPECT_TRUE(config.schedule);
  return config.schedule.value_or(ScheduleConfig());
}

TEST(Keys, Defaults) {
  const Config config = config_from_json("{}");
  EXPECT_EQ(config.gradient_clipping, 1);
  EXPECT_TRUE(config.managed_gradient_accumulation);
  EXPECT_FALSE(config.memory_bytes || config.io || config.precision || config.optimizer ||
               config.schedule || config.steps_per_print || config.loss_scale.dynamic);
  EXPECT_EQ(config.loss_scale.initial, 1);
  EXPECT_EQ(config.needless_note, "");
}

TEST(Keys, EveryKeyTakesAuto) {
  for (const Key& key : all_keys()) {
    if (is_other_tools(key)) continue;
    EXPECT_EQ(config_from_json(nested(key.path, "'AUTO'")).warnings, Strings{}) << key.path;
  }
}

// A key that is in the table but that no reader takes would be dropped in silence.
TEST(Keys, EveryHonouredKeyIsRead) {
  std::vector<std::string> bases{
      ("{fp16: true, torch_autocast: {enabled: true, dtype: fp16}, optimizer: {type: Adam}, "
       "zero_optimization: {offload_param: {device: nvme}, offload_optimizer: {device: nvme}}, "
       "scheduler: {type: WarmupDecayLR}}"),
      "{scheduler: {type: WarmupCosineLR}}",
      "{scheduler: {type: LRRangeTest}}",
      "{scheduler: {type: AnnealingLR}}",
      "{optimizer: {type: Muon}}",
      "{scheduler: {type: OneCycle, params: {cycle_min_lr: 1, cycle_max_lr: 2}}}"};
  for (const Kernel* kernel : kernels()) {
    bases.push_back(nested("optimizer.type", std::string(kernel->name)));
  }
  for (const Key& key : all_keys()) {
    if (key.kind != KeyKind::kHonoured) continue;
    EXPECT_TRUE(std::ranges::any_of(bases, [&](const std::string& base) {
      const std::string error = error_of(
          [&] { return with_overrides(config_from_json(base), nested(key.path, "{a: 1}")); });
      return bool{mentions(error, {std::string(key.path) + " is a block"})};
    })) << key.path;
  }
}

TEST(Keys, MissingFeaturesAreRefusedByName) {
  for (const Key& key : all_keys()) {
    if (key.kind != KeyKind::kMissing || is_other_tools(key)) continue;
    EXPECT_TRUE(mentions(refusal(nested(key.path, "7")), {"line 1", key.path, key.meaning}));
    EXPECT_TRUE(mentions(refusal(nested(key.path, "{enabled: true}")), {key.path, key.meaning}));
  }
  for (const auto& [path, value] : Cases{{"overspill.activations", "nvme"},
                                         {"overspill.timeline", "true"},
                                         {"gradient_allreduce_op", "sum"},
                                         {"sparse_attention", "{mode: fixed}"},
                                         {"compile", "{deepcompile: true}"},
                                         {"compression_training", "{a: {b: {enabled: true}}}"},
                                         {"data_types.keep_in_fp32_modules", "[norm]"}}) {
    EXPECT_TRUE(mentions(refusal(nested(path, value)), {path}));
  }
}

TEST(Keys, FeaturesThatAreOffAreAccepted) {
  for (const auto& [path, value] : Cases{{"overspill.activations", "Memory"},
                                         {"amp", "{enabled: 'auto', opt_level: O1}"},
                                         {"elasticity", "{max_gpus: 4}"},
                                         {"data_efficiency", "{enabled: false, a: {enabled: 1}}"},
                                         {"sparse_gradients", "'false'"},
                                         {"zero_optimization.zenflow", "{_comment: later}"},
                                         {"data_types.keep_in_fp32_modules", "[]"},
                                         {"pipeline", "{stages: 1, seed_layers: true}"},
                                         {"zero_optimization.mics_shard_size", "-1.0"},
                                         {"scheduler.params.last_batch_iteration", "-1"},
                                         {"optimizer.params.fp32_optimizer_states", "true"}}) {
    EXPECT_EQ(from_file(nested(path, value)).warnings, Strings{}) << path;
  }
}

// The names in DeepSpeed's documentation, kept apart from the table so that a lost row shows.
TEST(Keys, EveryKeyOfDeepSpeedIsHonouredNeedlessOrRefused) {
  const std::string offload = "device nvme_path buffer_count pin_memory ";
  for (const auto& [block, names] : std::initializer_list<std::pair<std::string, std::string>>{
           {"",
            "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps "
            "managed_gradient_accumulation gradient_clipping optimizer scheduler bfloat16 "
            "communication_data_type prescale_gradients gradient_predivide_factor allgather_size "
            "gradient_allreduce_op zero_allow_untested_optimizer zero_force_ds_cpu_optimizer "
            "dataloader_drop_last steps_per_print wall_clock_breakdown memory_breakdown dump_state "
            "tensorboard csv_monitor wandb comet flops_profiler aio activation_checkpointing "
            "pipeline tensor_parallel expert_parallel sequence_parallel_size hybrid_engine compile "
            "compression_training quantize_training weight_quantization sparse_attention amp "
            "sparse_gradients progressive_layer_drop curriculum_learning data_efficiency "
            "elasticity autotuning nebula datastates_ckpt"},
           {"fp16.",
            "enabled auto_cast loss_scale initial_scale_power loss_scale_window hysteresis "
            "consecutive_hysteresis min_loss_scale fp16_master_weights_and_grads"},
           {"bf16.",
            "enabled bf16_master_weights_and_grads bf16_optimizer_states check_grad_overflow "
            "immediate_grad_update"},
           {"torch_autocast.", "enabled dtype lower_precision_safe_modules"},
           {"data_types.", "grad_accum_dtype param_dtype buffer_dtype"},
           {"checkpoint.",
            "tag_validation use_node_local_storage checkpoint_serialization writer parallel_write "
            "load_universal"},
           {"zero_optimization.",
            "stage overlap_comm contiguous_gradients reduce_scatter allgather_partitions zenflow "
            "use_multi_rank_bucket_allreduce reduce_bucket_size allgather_bucket_size leaf_module "
            "sub_group_size prefetch_bucket_size param_persistence_threshold max_live_parameters "
            "model_persistence_threshold max_reuse_distance gather_16bit_weights_on_model_save "
            "stage3_gather_fp16_weights_on_model_save module_granularity_threshold legacy_stage1 "
            "use_all_reduce_for_fetch_params allgather_sequential round_robin_gradients "
            "pipeline_loading_checkpoint log_trace_cache_warnings enable_sanity_checks cpu_offload "
            "save_muon_momentum_buffer_in_memory ignore_unused_parameters memory_efficient_linear "
            "override_module_apply load_from_fp32_weights elastic_checkpoint cpu_offload_param "
            "zero_hpz_partition_size zero_quantized_weights zero_quantized_nontrainable_weights "
            "zero_quantized_gradients zeropp_loco_param mics_shard_size "
            "mics_hierarchical_params_gather cpu_offload_use_pin_memory"},
           {"zero_optimization.offload_param.", offload + "buffer_size max_in_cpu"},
           {"zero_optimization.offload_optimizer.",
            offload +
                "pipeline_read pipeline_write fast_init ratio super_offload cpuadam_cores_perc"},
           {"optimizer.params.",
            "lr betas eps weight_decay bias_correction adam_w_mode torch_adam amsgrad "
            "fp32_optimizer_states max_grad_norm"}}) {
    std::istringstream words(names);
    for (std::string name; words >> name;)
      EXPECT_NE(find_key(block, name), nullptr) << block << name;
  }
}

TEST(Keys, EveryNeedlessKeyIsListed) {
  for (const Key& key : all_keys()) {
    if (key.kind != KeyKind::kTuning || is_other_tools(key)) continue;
    EXPECT_TRUE(mentions(config_from_json(nested(key.path, "1")).needless_note, {name_of(key)}));
  }
}

TEST(Keys, WhatOnlyLowersPrecisionIsOverruledWithAWarning) {
  for (const auto& [path, value] : Cases{{"fp16.fp16_master_weights_and_grads", "true"},
                                         {"bf16.bf16_master_weights_and_grads", "true"},
                                         {"bf16.bf16_optimizer_states", "true"},
                                         {"optimizer.params.fp32_optimizer_states", "false"},
                                         {"communication_data_type", "fp16"}}) {
    const Config config = from_file(nested(path, value));
    ASSERT_EQ(config.warnings.size(), 1) << path;
    EXPECT_TRUE(mentions(config.warnings.front(), {"line 1", path, "fp32"}));
    EXPECT_FALSE(config.communication_dtype);
  }
  EXPECT_EQ(from_file("{bf16: true, fp32_allreduce: true}").communication_dtype, DType::kFloat32);
}

TEST(Keys, ZeroStage) {
  for (const auto& [block, stage] :
       {std::pair("{}", 0), std::pair("{stage: '2'}", 2), std::pair("{stage: AUTO}", 3),
        std::pair("true", 1), std::pair("false", 0)}) {
    EXPECT_EQ(from_file(nested("zero_optimization", block)).zero_stage, stage) << block;
  }
  const Config odd = from_file("{zero_optimization: {stage: 4}}");
  EXPECT_EQ(odd.zero_stage, 3);
  EXPECT_TRUE(mentions(odd.warnings.at(0), {"stage is 4"}));
}

TEST(Keys, TheOldSpellingOfClipping) {
  const std::string old = "optimizer: {type: Adam, params: {max_grad_norm: 0.5}}";
  EXPECT_EQ(from_file(old).gradient_clipping, 0.5);
  EXPECT_EQ(
      from_file(nested("optimizer.params.max_grad_norm", "auto")).written("gradient_clipping"),
      R"("auto")");
  const Config both = from_file(old + "\ngradient_clipping: 5e-1");
  const Config config = with_overrides(both, "{gradient_clipping: 2}");
  EXPECT_EQ(config_from_json(config.to_json()).gradient_clipping, 2);
}

TEST(Keys, TuningKeysTakeAnyValueAndAreListedOnce) {
  const Config config = config_from_json(R"({aio: {thread_count: 1}, aio: {},
      checkpoint: {load_universal: true},
      zero_optimization: {max_reuse_distance: -1, reduce_bucket_size: 3686.4, cpu_offload: true}})");
  EXPECT_EQ(config.needless_note,
            "config: these keys have no effect in Overspill: aio, checkpoint.load_universal, "
            "zero_optimization.{stage3_max_reuse_distance, reduce_bucket_size, cpu_offload}");
  EXPECT_EQ(config.warnings, Strings{});
  EXPECT_TRUE(mentions(from_file("{zero_optimization: true}").needless_note, {"zero_opt"}));
}

TEST(Keys, DevicesAndRanks) {
  const Config config =
      config_from_json("{overspill: {device: CUDA, device_memory: '1GiB', rank_timeout: 0.5}}");
  EXPECT_EQ(config.device, "cuda");
  EXPECT_EQ(config.device_memory_bytes, kGiB);
  EXPECT_EQ(config.rank_timeout_seconds, 0.5);
  EXPECT_EQ(config.needless_note, "");
  EXPECT_EQ(config_from_json("{overspill: {device: auto}}").device, "auto");
  const Config plain = config_from_json("{}");
  EXPECT_FALSE(plain.device || plain.device_memory_bytes || plain.rank_timeout_seconds);
}

TEST(Keys, UnknownKeysGetOneWarningEach) {
  const Strings warnings =
      from_file("{gradient_cliping: 0,\n zero_optimization: {aio: {a: 1, b: 2}},\n --bf16: 1}")
          .warnings;
  ASSERT_EQ(warnings.size(), 3);
  EXPECT_TRUE(mentions(warnings.at(0), {"line 1", "cliping", "nearest is gradient_clipping"}));
  EXPECT_TRUE(mentions(warnings.at(1), {"line 2", "zero_optimization.aio", "nearest is aio"}));
  EXPECT_TRUE(mentions(warnings.at(2), {"line 3", "nearest is bf16"}));
}

TEST(Keys, WhatWouldSpoilARunIsAnError) {
  for (const auto& [text, part] : Cases{
           {"overspill: {memroy: 1}", "nearest is overspill.memory"},
           {"overspill: {device: tpu}", "auto, cpu, cuda"},
           {"overspill: {rank_timeout: 0}", "seconds above 0"},
           {"overspill: {rank_timeout: inf}", "seconds above 0"},
           {"optimizer: {type: Adam, params: {weight_decy: 1}}", "params.weight_decay"},
           {"optimizer: {type: Adam, lr: 1}", "nearest is optimizer.params.lr"},
           {"optimizer: {type: OneBitAdam, params: {freeze_step: 1}}", "OneBitAdam"},
           {"optimizer: {type: Adam, params: {momentum: 1}}", "not a parameter of Adam"},
           {"gradient_clipping: 2, optimizer: {type: Adam, params: {max_grad_norm: 1}}",
            "Keep only gradient_clipping"},
           {"optimizer: {type: Adam, params: {adam_w_mode: 1, adamw_mode: 0}}", "contradicts"},
           {"optimizer: {type: Adam, params: {betas: [0.9]}}", "two numbers"},
           {"optimizer: {type: Adam, params: {betas: [0.9, 1]}}", "betas[1]"},
           {"optimizer: {type: Adam, params: {lr: -1}}", "optimizer.params.lr is -1"},
           {"optimizer: {type: Adam, params: {lr: nan}}", "optimizer.params.lr"},
           {"optimizer: {type: SGD, params: {nesterov: true}}", "momentum"},
           {"optimizer: {params: {lr: 1}}", "optimizer.type"},
           {"optimizer: Adam", "a block"},
           {"scheduler: {type: StepLR, params: {gamma: 1}}", "StepLR"},
           {"scheduler: {type: WarmupLR, params: {total_num_steps: 9}}", "not a parameter"},
           {"scheduler: {type: OneCycle}", "cycle_min_lr"},
           {"scheduler: {params: {warmup_num_steps: 9}}", "scheduler.type"},
           {"zero_optimization: {bf16: {enabled: true}}", "top level"},
           {"aio: {gradient_clipping: 0}", "top level"},
           {"zero_optimization: {offload_param: {device: ssd}}", "nvme, cpu, none"},
           {"bf16: true, fp16: true", "both"},
           {"bf16: {enabled: maybe}", "true or false"},
           {"bf16: true, data_types: {param_dtype: fp16}", "Write bf16"},
           {"communication_data_type: int8", "communication_data_type"},
           {"torch_autocast: {enabled: true}", "torch_autocast.dtype"},
           {"train_batch_size: 1.5", "whole number"},
           {"train_batch_size: 1e30", "or less"},
           {"gradient_accumulation_steps: 0", "1 or more"},
           {"gradient_clipping: null", "0 for no clipping"},
           {"overspill: {memory: lots}", "512MiB"},
           {"overspill: {memory: 0}", "above 0"},
           {"overspill: {paths: ['/a', '']}", "paths[1]"},
           {"overspill: {paths: '/a,/b'}", "a list"},
           {"overspill: {paths: /a # fast\n}", "in quotes"},
       }) {
    EXPECT_TRUE(mentions(refusal("{\n" + std::string(text) + "}"), {"ds.json, line 2:", part}));
  }
}

TEST(Keys, DuplicatesMustAgree) {
  EXPECT_EQ(from_file("{train_batch_size: 8, Train_Batch_Size: '8.0'}").batch.total, 8);
  EXPECT_TRUE(mentions(refusal("{fp16: {enabled: true},\nfp16: {enabled: false}}"),
                       {"line 2: fp16", "twice", "line 1"}));
  EXPECT_TRUE(mentions(refusal("{bf16: {enabled: false}, bfloat16: {enabled: true}}"),
                       {"bfloat16", "old name of bf16", "Keep one"}));
  EXPECT_EQ(from_file("{bf16: {enabled: true}, bfloat16: {enabled: true}}").precision,
            DType::kBFloat16);
}

TEST(Keys, Scalars) {
  const Config config = from_file(R"({managed_gradient_accumulation: "false", steps_per_print: 1e2,
      dataloader_drop_last: 1, gradient_clipping: 0, overspill: {memory: "4GiB", io: AIO}})");
  EXPECT_FALSE(config.managed_gradient_accumulation);
  EXPECT_TRUE(config.dataloader_drop_last);
  EXPECT_EQ(config.steps_per_print, 100);
  EXPECT_EQ(config.gradient_clipping, 0);
  EXPECT_EQ(config.memory_bytes, 4 * kGiB);
  EXPECT_EQ(config.io, IoBackend::kAio);
  EXPECT_FALSE(from_file("{steps_per_print: Infinity}").steps_per_print);
}

TEST(Keys, Paths) {
  const auto offload = [](const std::string& param, const std::string& optimizer) {
    return from_file("{zero_optimization: {offload_param: {" + param + "}, offload_optimizer: {" +
                     optimizer + "}}}");
  };
  const std::string nvme = "device: nvme, nvme_path: ";
  EXPECT_EQ(offload(nvme + "'/a'", nvme + "'/a/'").paths, Strings{"/a"});
  EXPECT_EQ(offload("device: cpu, nvme_path: '/a'", nvme + "none").paths, Strings{});
  const Config two = offload(nvme + "'/a'", nvme + "'b'");
  EXPECT_EQ(two.paths, (Strings{"/a", "b"}));
  EXPECT_EQ(with_overrides(two, "{overspill: {paths: ['/c', '/d']}}").paths, (Strings{"/c", "/d"}));
}

TEST(Keys, Precision) {
  Config config = from_file(R"({fp16: {enabled: true, auto_cast: true, initial_scale_power: 4,
      loss_scale_window: 7, hysteresis: 3, consecutive_hysteresis: true, min_loss_scale: 0},
      data_types: {grad_accum_dtype: float, buffer_dtype: torch.bfloat16, param_dtype: half}})");
  EXPECT_EQ(config.precision, DType::kFloat16);
  EXPECT_EQ(config.grad_accum_dtype, DType::kFloat32);
  EXPECT_EQ(config.buffer_dtype, DType::kBFloat16);
  const LossScaleConfig scale = config.loss_scale;
  EXPECT_TRUE(config.fp16_auto_cast && scale.dynamic && scale.consecutive_hysteresis);
  EXPECT_EQ(std::tuple(scale.initial, scale.minimum, scale.window, scale.hysteresis),
            std::tuple(16, 0, 7, 3));

  config = from_file("{fp16: {enabled: true, loss_scale: 128, loss_scale_window: 0}}");
  EXPECT_FALSE(config.loss_scale.dynamic);
  EXPECT_EQ(config.loss_scale.initial, 128);
  EXPECT_EQ(from_file("{bf16: true, fp16: {loss_scale: 128}}").loss_scale.initial, 1);
  config = from_file("{torch_autocast: {enabled: true, dtype: float16}}");
  EXPECT_EQ(config.autocast_dtype, DType::kFloat16);
  EXPECT_TRUE(config.loss_scale.dynamic);
}

TEST(Optimizer, AdamIsDecoupledByDefault) {
  const auto decay = [](const std::string& block) {
    const UpdateRule rule = rule_of(block);
    return fmt::format("{} {}", rule.algorithm, rule.weight_decay);
  };
  EXPECT_EQ(decay("{type: Adam}"), "AdamW 0");
  EXPECT_EQ(decay("{type: adam, params: {adam_w_mode: false}}"), "Adam 0");
  EXPECT_EQ(decay("{type: AdamW, params: {adam_w_mode: false}}"), "AdamW 0");
  EXPECT_EQ(decay("{type: Adam, params: {torch_adam: true}}"), "AdamW 0.01");
  EXPECT_EQ(decay("{type: Adam, params: {torch_adam: 1, weight_decay: 0}}"), "AdamW 0");
  EXPECT_EQ(decay("{type: Adam, params: {torch_adam: 1, adam_w_mode: 0}}"), "Adam 0");
}

TEST(Optimizer, TheNamesOfDeepSpeedsClasses) {
  for (const auto& [name, algorithm] :
       {std::pair("FusedAdam", "AdamW"), std::pair("DeepSpeedCPUAdam", "AdamW"),
        std::pair("cpu_adam", "AdamW"), std::pair("FusedLion", "Lion"),
        std::pair("DeepSpeedCPUAdagrad", "Adagrad")}) {
    EXPECT_EQ(rule_of(nested("type", name)).algorithm, algorithm) << name;
  }
  EXPECT_EQ(rule_of("{type: CPUAdam, params: {adamw_mode: false}}").algorithm, "Adam");
}

TEST(Optimizer, OtherNamesAreRefusedWithTheCure) {
  for (const char* name : {"Lamb", "FusedLamb", "MuAdam", "OneBitAdam", "ZeroOneAdam", "RMSprop",
                           "Adamax", "NAdam", "cpu_torch_adam"}) {
    EXPECT_TRUE(mentions(refusal(nested("optimizer.type", name)), {"line 1", name, "optimizer="}));
  }
  EXPECT_TRUE(mentions(refusal(nested("scheduler.type", "StepLR")), {"StepLR", "lr_scheduler="}));
}

TEST(Optimizer, ParametersAndDefaults) {
  UpdateRule rule = rule_of(
      "{type: AdamW, params: {lr: 3, betas: [.1, .2], eps: 4, amsgrad: 1, bias_correction: 0}}");
  EXPECT_EQ(std::tuple(rule.lr, rule.get("betas"), rule.number("eps")),
            std::tuple(3, OptionValue(.1, .2), 4));
  EXPECT_TRUE(rule.number("amsgrad") == 1 && rule.number("bias_correction") == 0);
  rule = rule_of("{type: Lion}");
  EXPECT_EQ(std::tuple(rule.algorithm, rule.lr, rule.get("betas").second),
            std::tuple("Lion", 1e-3, .999));
  rule = rule_of("{type: Adagrad, params: {lr_decay: 2, betas: auto}}");
  EXPECT_EQ(std::tuple(rule.algorithm, rule.lr, rule.number("eps"), rule.number("lr_decay")),
            std::tuple("Adagrad", 1e-2, 1e-10, 2));
  rule = rule_of("{type: SGD, params: {momentum: .5, dampening: .25, maximize: true}}");
  EXPECT_EQ(
      std::tuple(rule.algorithm, rule.number("momentum"), rule.number("dampening"), rule.maximize),
      std::tuple("SGD", .5, .25, true));
}

TEST(Scheduler, WarmupPeak) {
  const auto peak = [](const std::string& block) {
    return Schedule(schedule_of(block), {5}, 2000).rates(1002).at(0);
  };
  EXPECT_EQ(peak("{type: WarmupLR}"), 5);
  EXPECT_EQ(peak("{type: WarmupLR, params: {warmup_max_lr: [2]}}"), 2);
  EXPECT_EQ(peak("{type: WarmupDecayLR}"), 5);
  EXPECT_EQ(peak("{type: WarmupDecayLR, params: {warmup_max_lr: auto}}"), 5);
}

TEST(Scheduler, Parameters) {
  const ScheduleConfig::Warmup warmup =
      schedule_of(R"({type: WarmupCosineLR, params: {warmup_num_steps: 4, total_num_steps: 8,
          warmup_type: linear, warmup_min_ratio: .5, cos_min_ratio: .25}})")
          .warmup;
  EXPECT_EQ(std::tuple(warmup.steps, warmup.total_steps, warmup.linear, warmup.start_ratio,
                       warmup.end_ratio),
            std::tuple(4, 8, true, .5, .25));
  const Schedule range(schedule_of(R"({type: LRRangeTest, params: {lr_range_test_min_lr: 2,
      lr_range_test_step_size: 2, lr_range_test_step_rate: 3, lr_range_test_staircase: true}})"),
                       {1});
  EXPECT_EQ(range.rates(4).at(0), 8);
  const ScheduleConfig::Cycle cycle =
      schedule_of(R"({type: OneCycle, params: {cycle_min_lr: 1, cycle_max_lr: 2,
          cycle_first_step_size: 3, cycle_first_stair_count: 4, decay_step_size: 5,
          decay_lr_rate: 6, cycle_min_mom: .1, cycle_max_mom: .2, decay_mom_rate: 7}})")
          .cycle;
  EXPECT_EQ(std::tuple(cycle.down_steps, cycle.down_stairs, cycle.decay_steps, cycle.rate_decay,
                       cycle.low_momentum, cycle.high_momentum, cycle.momentum_decay),
            std::tuple(3, 4, 5, 6, .1, .2, 7));
  EXPECT_TRUE(mentions(refusal("{scheduler: {type: WarmupLR, params: {warmup_type: cosine}}}"),
                       {"warmup_type", "cosine", "linear"}));
}

TEST(Batch, Triangle) {
  const auto config = [](const std::string& total, const std::string& micro,
                         const std::string& steps) {
    return from_file("{\ntrain_batch_size: " + total + ", train_micro_batch_size_per_gpu: " +
                     micro + ", gradient_accumulation_steps: " + steps + "}");
  };
  const auto sizes = [&](const char* total, const char* micro, const char* steps) {
    const BatchSizes result = config(total, micro, steps).batch.resolve(2);
    return std::tuple(result.total.value_or(-1), result.micro.value_or(-1), result.accumulation);
  };
  EXPECT_EQ(sizes("24", "3", "4"), std::tuple(24, 3, 4));
  EXPECT_EQ(sizes("24", "3", "auto"), std::tuple(24, 3, 4));
  EXPECT_EQ(sizes("24", "auto", "4"), std::tuple(24, 3, 4));
  EXPECT_EQ(sizes("auto", "3", "4"), std::tuple(24, 3, 4));
  EXPECT_EQ(sizes("24", "auto", "auto"), std::tuple(24, 12, 1));
  EXPECT_EQ(sizes("auto", "3", "auto"), std::tuple(6, 3, 1));
  EXPECT_EQ(sizes("auto", "auto", "4"), std::tuple(-1, -1, 4));
  EXPECT_EQ(sizes("auto", "auto", "auto"), std::tuple(-1, -1, 1));
  EXPECT_TRUE(mentions(error_of([&] { return sizes("48", "3", "4"); }), {"line 2", "48", "= 24"}));
  EXPECT_TRUE(mentions(error_of([&] { return sizes("3", "3", "auto"); }), {"a multiple of"}));
  EXPECT_THROW((void)config("1", "1", "1").batch.resolve(0), ConfigError);
}

TEST(Overrides, ReplaceSingleKeysWhateverTheirSpelling) {
  const Config base = from_file(R"({bfloat16: {enabled: true}, overspill: {memory: 5, io: aio},
      Optimizer: {type: SGD, params: {LR: 1, momentum: .5}}})");
  const Config config = with_overrides(
      base, "{bf16: false, optimizer: {params: {lr: 2}}, overspill: {memory: null, io: auto}}");
  const UpdateRule rule = config.optimizer.value_or(OptimizerConfig()).rule;
  EXPECT_EQ(std::tuple(rule.algorithm, rule.lr, rule.number("momentum")), std::tuple("SGD", 2, .5));
  EXPECT_FALSE(config.precision);
  EXPECT_EQ(config.memory_bytes, 5);
  EXPECT_EQ(config.io, IoBackend::kAuto);
  EXPECT_TRUE(mentions(error_of([&] { return with_overrides(base, "{overspill: {memory: x}}"); }),
                       {"overrides: overspill.memory"}));
}

TEST(DefaultMemory, IsHalfOfTheTightestLimit) {
  const TempFolder root;
  const auto put = [&](const char* file, const char* text) {
    write_file(root.path() / file, text);
    return default_memory_bytes(root.path());
  };
  EXPECT_THROW(default_memory_bytes(root.path()), ConfigError);
  EXPECT_EQ(put("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   20 kB\n"), 10 * kKiB);

  put("proc/self/cgroup", "4:cpu,memory:/hidden\n3:pids:/\n0::/slice/job:1\n");
  EXPECT_EQ(put("sys/fs/cgroup/slice/job:1/memory.max", "max\n"), 10 * kKiB);
  EXPECT_EQ(put("sys/fs/cgroup/slice/memory.max", "8000\n"), 4000);
  EXPECT_EQ(put("sys/fs/cgroup/slice/memory.current", "5000\n"), 1500);
  EXPECT_EQ(put("sys/fs/cgroup/slice/memory.stat", "file 9\ninactive_file 600\nactive_file 400\n"),
            2000);
  EXPECT_EQ(put("sys/fs/cgroup/slice/job:1/memory.high", "3000\n"), 1500);

  EXPECT_EQ(put("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n"), 1000);
  EXPECT_EQ(put("sys/fs/cgroup/memory/memory.usage_in_bytes", "2200\n"), 0);
  EXPECT_EQ(put("sys/fs/cgroup/memory/memory.stat", "inactive_file 2\ntotal_inactive_file 600\n"),
            200);
}

}  // namespace
}  // namespace overspill
