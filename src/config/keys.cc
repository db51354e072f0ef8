#include "config/keys.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/spelling.h"
#include "config/text.h"

namespace overspill {
namespace {

using enum KeyKind;

constexpr auto kKeys = std::to_array<Key>({
    {"overspill", kStrictBlock},
    {"overspill.memory", kHonoured},
    {"overspill.paths", kHonoured},
    {"overspill.io", kHonoured},
    {"overspill.device", kHonoured},
    {"overspill.device_memory", kHonoured},
    {"overspill.rank_timeout", kHonoured},
    {"overspill.activations", kHonoured},
    {"overspill.timeline", kHonoured},

    {"train_batch_size", kHonoured},
    {"train_micro_batch_size_per_gpu", kHonoured},
    {"gradient_accumulation_steps", kHonoured},
    {"managed_gradient_accumulation", kHonoured},
    {"gradient_clipping", kHonoured},
    {"dataloader_drop_last", kHonoured},
    {"steps_per_print", kHonoured},
    {"communication_data_type", kHonoured},
    {"gradient_allreduce_op", kMissing, "mean"},

    {"optimizer", kStrictBlock},
    {"optimizer.type", kHonoured},
    {"optimizer.legacy_fusion", kTuning},
    {"optimizer.params", kStrictBlock},
    {"optimizer.params.lr", kHonoured},
    {"optimizer.params.betas", kHonoured},
    {"optimizer.params.eps", kHonoured},
    {"optimizer.params.weight_decay", kHonoured},
    {"optimizer.params.bias_correction", kHonoured},
    {"optimizer.params.adam_w_mode", kHonoured},
    {"optimizer.params.torch_adam", kHonoured},
    {"optimizer.params.amsgrad", kHonoured},
    {"optimizer.params.maximize", kHonoured},
    {"optimizer.params.momentum", kHonoured},
    {"optimizer.params.dampening", kHonoured},
    {"optimizer.params.nesterov", kHonoured},
    {"optimizer.params.lr_decay", kHonoured},
    {"optimizer.params.foreach", kTuning},
    {"optimizer.params.fused", kTuning},
    {"optimizer.params.capturable", kTuning},
    {"optimizer.params.set_grad_none", kTuning},
    {"optimizer.params.differentiable", kMissing},
    {"optimizer.params.fp32_optimizer_states", kMissing, "true"},
    {"optimizer.params.initial_accumulator_value", kMissing, "0"},
    {"optimizer.params.max_grad_norm", kHonoured},

    {"scheduler", kStrictBlock},
    {"scheduler.type", kHonoured},
    {"scheduler.params", kStrictBlock},
    {"scheduler.params.warmup_min_lr", kHonoured},
    {"scheduler.params.warmup_max_lr", kHonoured},
    {"scheduler.params.warmup_num_steps", kHonoured},
    {"scheduler.params.warmup_type", kHonoured},
    {"scheduler.params.total_num_steps", kHonoured},
    {"scheduler.params.warmup_min_ratio", kHonoured},
    {"scheduler.params.cos_min_ratio", kHonoured},
    {"scheduler.params.lr_range_test_min_lr", kHonoured},
    {"scheduler.params.lr_range_test_step_size", kHonoured},
    {"scheduler.params.lr_range_test_step_rate", kHonoured},
    {"scheduler.params.lr_range_test_staircase", kHonoured},
    {"scheduler.params.cycle_min_lr", kHonoured},
    {"scheduler.params.cycle_max_lr", kHonoured},
    {"scheduler.params.cycle_first_step_size", kHonoured},
    {"scheduler.params.cycle_second_step_size", kHonoured},
    {"scheduler.params.cycle_first_stair_count", kHonoured},
    {"scheduler.params.cycle_second_stair_count", kHonoured},
    {"scheduler.params.decay_step_size", kHonoured},
    {"scheduler.params.decay_lr_rate", kHonoured},
    {"scheduler.params.cycle_momentum", kHonoured},
    {"scheduler.params.cycle_min_mom", kHonoured},
    {"scheduler.params.cycle_max_mom", kHonoured},
    {"scheduler.params.decay_mom_rate", kHonoured},
    {"scheduler.params.last_batch_iteration", kMissing, "-1"},

    {"fp16", kBlock},
    {"fp16.enabled", kHonoured},
    {"fp16.auto_cast", kHonoured},
    {"fp16.loss_scale", kHonoured},
    {"fp16.initial_scale_power", kHonoured},
    {"fp16.loss_scale_window", kHonoured},
    {"fp16.hysteresis", kHonoured},
    {"fp16.consecutive_hysteresis", kHonoured},
    {"fp16.min_loss_scale", kHonoured},
    {"fp16.fp16", kTuning},
    {"fp16.type", kMissing, "fp16 float16"},
    {"fp16.fp16_master_weights_and_grads", kMissing},

    {"bf16", kBlock},
    {"bf16.enabled", kHonoured},
    {"bf16.check_grad_overflow", kTuning},
    {"bf16.immediate_grad_update", kTuning},
    {"bf16.bf16_master_weights_and_grads", kMissing},
    {"bf16.bf16_optimizer_states", kMissing},
    {"bfloat16", kOldName, "bf16"},

    {"torch_autocast", kBlock},
    {"torch_autocast.enabled", kHonoured},
    {"torch_autocast.dtype", kHonoured},
    {"torch_autocast.lower_precision_safe_modules", kHonoured},
    {"data_types", kBlock},
    {"data_types.grad_accum_dtype", kHonoured},
    {"data_types.param_dtype", kHonoured},
    {"data_types.buffer_dtype", kHonoured},

    // find_key() also accepts the stage3_ keys without that prefix.
    {"zero_optimization", kBlock},
    {"zero_optimization.stage", kTuning},
    {"zero_optimization.overlap_comm", kTuning},
    {"zero_optimization.contiguous_gradients", kTuning},
    {"zero_optimization.reduce_scatter", kTuning},
    {"zero_optimization.allgather_partitions", kTuning},
    {"zero_optimization.use_multi_rank_bucket_allreduce", kTuning},
    {"zero_optimization.reduce_bucket_size", kTuning},
    {"zero_optimization.allgather_bucket_size", kTuning},
    {"zero_optimization.sub_group_size", kTuning},
    {"zero_optimization.stage3_prefetch_bucket_size", kTuning},
    {"zero_optimization.stage3_param_persistence_threshold", kTuning},
    {"zero_optimization.stage3_model_persistence_threshold", kTuning},
    {"zero_optimization.stage3_max_live_parameters", kTuning},
    {"zero_optimization.stage3_max_reuse_distance", kTuning},
    {"zero_optimization.stage3_gather_16bit_weights_on_model_save", kTuning},
    {"zero_optimization.stage3_gather_fp16_weights_on_model_save", kTuning},
    {"zero_optimization.stage3_module_granularity_threshold", kTuning},
    {"zero_optimization.stage3_use_all_reduce_for_fetch_params", kTuning},
    {"zero_optimization.stage3_allgather_sequential", kTuning},
    {"zero_optimization.leaf_module", kTuning},
    {"zero_optimization.round_robin_gradients", kTuning},
    {"zero_optimization.legacy_stage1", kTuning},
    {"zero_optimization.pipeline_loading_checkpoint", kTuning},
    {"zero_optimization.log_trace_cache_warnings", kTuning},
    {"zero_optimization.enable_sanity_checks", kTuning},
    {"zero_optimization.save_muon_momentum_buffer_in_memory", kTuning},
    {"zero_optimization.ignore_unused_parameters", kTuning},
    {"zero_optimization.memory_efficient_linear", kTuning},
    {"zero_optimization.override_module_apply", kTuning},
    {"zero_optimization.load_from_fp32_weights", kTuning},
    {"zero_optimization.cpu_offload", kTuning},
    {"zero_optimization.cpu_offload_param", kTuning},
    {"zero_optimization.cpu_offload_params", kTuning},
    {"zero_optimization.cpu_offload_use_pin_memory", kTuning},
    {"zero_optimization.elastic_checkpoint", kMissing},
    {"zero_optimization.zero_hpz_partition_size", kMissing, "1 0"},
    {"zero_optimization.zero_quantized_weights", kMissing},
    {"zero_optimization.zero_quantized_nontrainable_weights", kMissing},
    {"zero_optimization.zero_quantized_gradients", kMissing},
    {"zero_optimization.zeropp_loco_param", kMissing},
    {"zero_optimization.mics_shard_size", kMissing, "-1 0"},
    {"zero_optimization.mics_hierarchical_params_gather", kMissing},
    {"zero_optimization.zenflow", kMissing},

    {"zero_optimization.offload_param", kBlock},
    {"zero_optimization.offload_param.device", kHonoured},
    {"zero_optimization.offload_param.nvme_path", kHonoured},
    {"zero_optimization.offload_param.buffer_count", kTuning},
    {"zero_optimization.offload_param.buffer_size", kTuning},
    {"zero_optimization.offload_param.max_in_cpu", kTuning},
    {"zero_optimization.offload_param.pin_memory", kTuning},

    {"zero_optimization.offload_optimizer", kBlock},
    {"zero_optimization.offload_optimizer.device", kHonoured},
    {"zero_optimization.offload_optimizer.nvme_path", kHonoured},
    {"zero_optimization.offload_optimizer.buffer_count", kTuning},
    {"zero_optimization.offload_optimizer.pin_memory", kTuning},
    {"zero_optimization.offload_optimizer.pipeline_read", kTuning},
    {"zero_optimization.offload_optimizer.pipeline_write", kTuning},
    {"zero_optimization.offload_optimizer.fast_init", kTuning},
    {"zero_optimization.offload_optimizer.ratio", kTuning},
    {"zero_optimization.offload_optimizer.cpuadam_cores_perc", kTuning},
    {"zero_optimization.offload_optimizer.super_offload", kMissing},

    {"checkpoint", kBlock},
    {"checkpoint.tag_validation", kTuning},
    {"checkpoint.use_node_local_storage", kTuning},
    {"checkpoint.checkpoint_serialization", kTuning},
    {"checkpoint.writer", kTuning},
    {"checkpoint.parallel_write", kTuning},
    {"checkpoint.load_universal", kTuning},

    {"aio", kTuning},
    {"activation_checkpointing", kTuning},
    {"prescale_gradients", kTuning},
    {"gradient_predivide_factor", kTuning},
    {"zero_allow_untested_optimizer", kTuning},
    {"zero_force_ds_cpu_optimizer", kTuning},
    {"allgather_size", kTuning},
    {"disable_allgather", kTuning},
    {"wall_clock_breakdown", kTuning},
    {"memory_breakdown", kTuning},
    {"dump_state", kTuning},
    {"tensorboard", kTuning},
    {"csv_monitor", kTuning},
    {"wandb", kTuning},
    {"comet", kTuning},
    {"comms_logger", kTuning},
    {"flops_profiler", kTuning},

    {"pipeline", kBlock},
    {"pipeline.partition", kTuning},
    {"pipeline.seed_layers", kTuning},
    {"pipeline.activation_checkpoint_interval", kTuning},
    {"pipeline.pipe_partitioned", kTuning},
    {"pipeline.grad_partitioned", kTuning},
    {"pipeline.use_reentrant", kTuning},
    {"pipeline.stages", kMissing, "1 0"},
    {"tensor_parallel", kBlock},
    {"tensor_parallel.autotp_size", kMissing, "1 0"},
    {"tensor_parallel.tp_size", kMissing, "1 0"},
    {"tensor_parallel.tp", kBlock},
    {"tensor_parallel.tp.tp_size", kMissing, "1 0"},
    {"tensor_parallel.tp.tp_grain_size", kTuning},
    {"tensor_parallel.tp_overlap_comm", kTuning},
    {"expert_parallel", kMissing},
    {"sequence_parallel_size", kMissing, "1 0"},
    {"hybrid_engine", kMissing, kOffUnlessEnabled},
    {"compile", kMissing, kOffUnlessEnabled},
    {"compression_training", kMissing, kOffUnlessEnabled},
    {"quantize_training", kMissing, kOffUnlessEnabled},
    {"weight_quantization", kMissing},
    {"sparse_attention", kMissing},
    {"sparse_gradients", kMissing},
    {"progressive_layer_drop", kMissing, kOffUnlessEnabled},
    {"curriculum_learning", kMissing, kOffUnlessEnabled},
    {"data_efficiency", kMissing, kOffUnlessEnabled},
    {"elasticity", kMissing, kOffUnlessEnabled},
    {"autotuning", kMissing, kOffUnlessEnabled},
    {"nebula", kMissing, kOffUnlessEnabled},
    {"datastates_ckpt", kMissing},
    {"amp", kMissing, kOffUnlessEnabled},

    {"compute_environment", kForeign, "accelerate"},
    {"deepspeed_config", kForeign, "accelerate"},
    {"pipe_parallel_size", kForeign, "GPT-NeoX"},
    {"lr_decay_style", kForeign, "GPT-NeoX"},
    {"train_iters", kForeign, "GPT-NeoX"},
});

constexpr size_t kLongestName = 64;

std::string_view name_of(const Key& key) { return key.path.substr(key.path.rfind('.') + 1); }

bool is_in(const Key& key, std::string_view block) {
  return key.path.starts_with(block) && key.path.size() == block.size() + name_of(key).size();
}

bool is_called(const Key& key, std::string_view name) {
  constexpr std::string_view kOptional = "stage3_";
  const std::string_view own = name_of(key);
  return own == name || (own.starts_with(kOptional) && own.substr(kOptional.size()) == name);
}

}  // namespace

std::span<const Key> all_keys() { return kKeys; }

const Key* find_key(std::string_view block, std::string_view name) {
  for (const Key& key : kKeys) {
    if (is_in(key, block) && is_called(key, name)) return &key;
  }
  return nullptr;
}

const Key* find_key(std::string_view path) {
  const size_t start = path.rfind('.') + 1;
  return find_key(path.substr(0, start), path.substr(start));
}

bool is_block(const Key& key) { return key.kind == kBlock || key.kind == kStrictBlock; }

const Key& nearest_key(std::string_view block, std::string_view name) {
  const Key* nearest = &kKeys.front();
  size_t least = std::numeric_limits<size_t>::max();
  for (const Key& key : kKeys) {
    if (key.kind == kForeign) continue;
    if (is_called(key, name)) return key;
    if (!is_in(key, block)) continue;
    const size_t distance = edit_distance(name.substr(0, kLongestName), name_of(key));
    if (distance < least) {
      least = distance;
      nearest = &key;
    }
  }
  return *nearest;
}

}  // namespace overspill
