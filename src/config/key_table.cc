// Every config key. docs/config-keys.md is made from these tables.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <deque>
#include <set>
#include <sstream>
#include <vector>

#include "config/keys.h"
#include "overspill/optimizer.h"

namespace overspill {
namespace {

using enum KeyKind;

constexpr auto kKeys = std::to_array<Key>({
    {"overspill", kStrictBlock,
     "Overspill's own settings, which replace DeepSpeed's buffer sizes."},
    {"overspill.memory", kHonoured,
     "RAM for weights, gradients, optimizer state and buffers, which the ranks of a machine "
     "divide. PyTorch itself and activations are outside it. Bytes, or a size: `GB` counts in "
     "powers of 1000, `GiB` and `G` in powers of 1024.",
     "Half of what is available, cgroup limits included"},
    {"overspill.paths", kHonoured,
     "A folder, or a list with one for each drive: see [Several "
     "drives](tuning.md#several-drives). `~` is expanded. Relative paths start at the working "
     "folder.",
     "The `nvme_path`s, else `overspill` in `$XDG_CACHE_HOME` or `~/.cache`"},
    {"overspill.io", kHonoured, "`uring`, `aio` or `threads`. `auto` takes the first that works.",
     "`auto`"},
    {"overspill.io_block_size", kHonoured,
     "The largest request to a drive: a multiple of `4KiB`, up to `512KiB`. "
     "[`overspill tune`](tuning.md#tune) finds this and the next two. They change no "
     "result.",
     "`512KiB`"},
    {"overspill.io_depth", kHonoured,
     "The most requests that each thread has in flight, up to 256.", "8"},
    {"overspill.io_threads", kHonoured,
     "Each rank's threads for reads, updates and writes, up to 256.",
     "8 to 32, by the cores and the budget"},
    {"overspill.device", kHonoured, "Where the model computes: `auto`, `cpu` or `cuda`.",
     "The `OVERSPILL_DEVICE` variable, else `cuda` if PyTorch has a GPU, else `cpu`"},
    {"overspill.device_memory", kHonoured,
     "What Overspill may use [on each GPU](gpus-and-ranks.md#on-a-gpu). A size, as for `memory`.",
     "What the activations leave free"},
    {"overspill.rank_timeout", kHonoured,
     "Seconds, above 0, that a rank waits for one that is alive but neither comes nor uses the"
     " model. If it is set, it also replaces the 60 s after which a silent rank is given up.",
     "1800"},
    {"overspill.activations", kHonoured,
     "`disk` sends what autograd saves [through the store](tuning.md#activations-on-disk).",
     "`memory`"},
    {"overspill.accumulation", kHonoured,
     "The order of [a step's micro-batches](accumulation.md#the-order): `interleaved` or "
     "`sequential`. `auto` interleaves where that moves fewer bytes and changes no number.",
     "`auto`"},
    {"overspill.optimizer_state", kHonoured,
     "`8bit` keeps the state of Adam and AdamW [compactly](optimizer-state.md), which changes the "
     "numbers. `fp32` keeps PyTorch's.",
     "`fp32`"},
    {"overspill.timeline", kHonoured,
     "A file to record the run in, [for Perfetto](tuning.md#the-timeline). Rank 1 writes "
     "`run.rank1.json` beside `run.json`.",
     "None"},

    {"train_batch_size", kHonoured,
     "Samples in an update: the product of the next two keys and the number of ranks. Any of "
     "the three may be left out.",
     "From the other two"},
    {"train_micro_batch_size_per_gpu", kHonoured, "Samples in one forward pass on one rank.",
     "From the other two"},
    {"gradient_accumulation_steps", kHonoured, "Micro-batches in an update.",
     "From the other two, else 1"},
    {"managed_gradient_accumulation", kHonoured, "With `false`, every `step()` updates.", "`true`"},
    {"gradient_clipping", kHonoured, "The limit on the global norm of the gradients. 0 is off.",
     "**1.0**"},
    {"dataloader_drop_last", kHonoured,
     "Whether the loader that `initialize` builds drops a short last batch.", "`false`"},
    {"steps_per_print", kHonoured, "Updates between log lines.", "Never"},
    {"communication_data_type", kHonoured,
     "The type in which NCCL sums the ranks' gradients: `fp32` or the precision, which sends "
     "half the bytes. Any other would round them, and is ignored with a warning.",
     "`fp32`"},
    {"fp32_allreduce", kHonoured, "The old spelling of `communication_data_type: fp32`.",
     "`false`"},
    {"gradient_allreduce_op", kMissing, "Summing the ranks' gradients instead of averaging them.",
     "mean"},

    {"optimizer", kStrictBlock,
     "The update rule. An optimizer that is passed to `initialize` takes its place."},
    {"optimizer.type", kHonoured,
     "{}, also after `Fused`, `CPU` or `DeepSpeedCPU`, or [`Adafactor` or "
     "`Muon`](optimizer-state.md#adafactor-and-muon), which have defaults of their own. As in "
     "DeepSpeed, `Adam` means AdamW unless `adam_w_mode` is false. Other names (`Lamb`, "
     "`OneBitAdam`) are refused: pass the optimizer to `initialize`.",
     "None"},
    {"optimizer.spare_biases_and_norms", kHonoured,
     "Not DeepSpeed's. As in GPT-NeoX, no weight decay for a parameter that is named `bias`, that "
     "has "
     "`_no_weight_decay` set, or whose module is a `LayerNorm`, `RMSNorm` or `ScaleNorm` by the "
     "end "
     "of its class's name. Groups that the caller passes stay as they are, and the Trainer makes "
     "its own.",
     "`false`"},
    {"optimizer.params", kStrictBlock,
     R"(A parameter of another optimizer than the one named is an error, unless it is `"auto"`.)"},
    // KeyTable adds the kernels' hyperparameters here.
    {"optimizer.params.weight_decay", kHonoured,
     "Reaches biases and norms too, unless they are spared or the caller passes groups.",
     "0; AdamW with `torch_adam` 0.01"},
    {"optimizer.params.adam_w_mode", kHonoured,
     "Adam: decouples the weight decay. `AdamW` ignores it.", "`true`"},
    {"optimizer.params.adamw_mode", kHonoured, "`DeepSpeedCPUAdam`'s spelling of `adam_w_mode`.",
     "`true`"},
    {"optimizer.params.torch_adam", kHonoured, "Adam: takes PyTorch's default weight decay.",
     "`false`"},
    {"optimizer.params.muon_lr", kHonoured, "Muon: the rate of the hidden matrices.", "`lr`"},
    {"optimizer.params.adam_lr", kHonoured, "Muon: the rate of the other weights.", "`lr`"},
    {"optimizer.params.per_head_muon", kMissing, "Muon on each attention head by itself."},
    {"optimizer.params.maximize", kHonoured, "Climbs the gradient.", "`false`"},
    {"optimizer.params.max_grad_norm", kHonoured,
     "The old spelling of `gradient_clipping`. If it is above 0 and both are given, they must "
     "agree.",
     "None"},
    {"optimizer.params.fp32_optimizer_states", kLossy, "With `false`, 16-bit moments.", "true"},
    {"optimizer.params.differentiable", kMissing, "Autograd through the update."},
    {"optimizer.params.initial_accumulator_value", kMissing,
     "Adagrad: a sum that starts above zero.", "0"},

    {"scheduler", kStrictBlock,
     "The learning-rate schedule. A scheduler that is passed to `initialize` takes its place."},
    {"scheduler.type", kHonoured,
     "`WarmupLR`, `WarmupDecayLR`, `WarmupCosineLR`, `LRRangeTest`, `OneCycle`, or GPT-NeoX's "
     "`AnnealingLR`. PyTorch's "
     "names are refused: pass the scheduler to `initialize`.",
     "None"},
    {"scheduler.params", kStrictBlock,
     "The rates are DeepSpeed's, so with the default minimum the first two updates of a "
     "warm-up run at rate 0. A rate may be a list with one value for each parameter group. A "
     R"(parameter of another schedule than the one named is an error, unless it is `"auto"`.)"},
    {"scheduler.params.warmup_min_lr", kHonoured,
     "`WarmupLR`, `WarmupDecayLR`: the rate at the start, and after the decay.", "0"},
    {"scheduler.params.warmup_max_lr", kHonoured, "`WarmupLR`, `WarmupDecayLR`: the peak.",
     "The optimizer's"},
    {"scheduler.params.warmup_num_steps", kHonoured,
     "The three warm-ups: the length of the ramp. 0 is none. As in DeepSpeed, 1 counts as 2.",
     "1000"},
    {"scheduler.params.warmup_type", kHonoured, "The three warm-ups: `log` or `linear`.", "`log`"},
    {"scheduler.params.total_num_steps", kHonoured,
     "`WarmupDecayLR`, `WarmupCosineLR`, `AnnealingLR`: the updates in the run.",
     "The run's, where that is known"},
    {"scheduler.params.warmup_min_ratio", kHonoured,
     "`WarmupCosineLR`: the start, as a share of the optimizer's rate.", "0"},
    {"scheduler.params.cos_min_ratio", kHonoured,
     "`WarmupCosineLR`: the end, as a share of the optimizer's rate.", "1e-4"},
    {"scheduler.params.lr_range_test_min_lr", kHonoured, "`LRRangeTest`: the rate at the start.",
     "1e-3"},
    {"scheduler.params.lr_range_test_step_size", kHonoured, "`LRRangeTest`: updates in a period.",
     "2000"},
    {"scheduler.params.lr_range_test_step_rate", kHonoured,
     "`LRRangeTest`: the rise in a period, as a multiple of the first rate.", "1"},
    {"scheduler.params.lr_range_test_staircase", kHonoured,
     "`LRRangeTest`: rises only at the end of a period.", "`false`"},
    {"scheduler.params.cycle_min_lr", kHonoured, "`OneCycle`: the rate at both ends.", "Required"},
    {"scheduler.params.cycle_max_lr", kHonoured, "`OneCycle`: the peak.", "Required"},
    {"scheduler.params.cycle_first_step_size", kHonoured, "`OneCycle`: updates in the rise.",
     "2000"},
    {"scheduler.params.cycle_second_step_size", kHonoured, "`OneCycle`: updates in the fall.",
     "As the rise"},
    {"scheduler.params.cycle_first_stair_count", kHonoured,
     "`OneCycle`: stairs in the rise; 0 is smooth.", "0"},
    {"scheduler.params.cycle_second_stair_count", kHonoured, "`OneCycle`: stairs in the fall.",
     "As the rise"},
    {"scheduler.params.decay_step_size", kHonoured,
     "`OneCycle`: updates in a period of decay after the cycle; 0 is no decay.", "0"},
    {"scheduler.params.decay_lr_rate", kHonoured, "`OneCycle`: the decay of the rate in a period.",
     "0"},
    {"scheduler.params.cycle_momentum", kHonoured,
     "`OneCycle`: cycles the first beta against the rate, and sets the second to 0.99.", "`true`"},
    {"scheduler.params.cycle_min_mom", kHonoured, "`OneCycle`: the first beta at the peak.", "0.8"},
    {"scheduler.params.cycle_max_mom", kHonoured, "`OneCycle`: the first beta at both ends.",
     "0.9"},
    {"scheduler.params.decay_mom_rate", kHonoured,
     "`OneCycle`: the growth of the first beta in a period of decay.", "0"},
    {"scheduler.params.lr_decay_style", kHonoured,
     "`AnnealingLR`: `constant`, `linear`, `cosine` or `exponential`, from the optimizer's rate. "
     "As in "
     "GPT-NeoX, each curve goes on past the schedule's end, where the cosine rises again.",
     "`linear`"},
    {"scheduler.params.lr_decay_iters", kHonoured,
     "`AnnealingLR`: the updates in the schedule, with its ramp.", "From the next key"},
    {"scheduler.params.lr_decay_fraction", kHonoured,
     "`AnnealingLR`: the same, as a share of `total_num_steps`.", "1"},
    {"scheduler.params.warmup", kHonoured,
     "`AnnealingLR`: the linear ramp, as a share of the schedule. It never passes the optimizer's "
     "rate.",
     "0.01"},
    {"scheduler.params.min_lr", kHonoured, "`AnnealingLR`: the least rate after the ramp.", "0"},
    {"scheduler.params.last_batch_iteration", kMissing,
     "Starting in the middle. A checkpoint restores the position.", "-1"},

    {"fp16", kBlock, "`fp16: true` is short for `enabled: true`."},
    {"fp16.enabled", kHonoured, "fp16 weights over fp32 masters. Not together with bf16.",
     "`false`"},
    {"fp16.auto_cast", kHonoured, "Casts floating-point inputs.", "`false`"},
    {"fp16.loss_scale", kHonoured, "0 is dynamic, and any other value is fixed.", "0"},
    {"fp16.initial_scale_power", kHonoured, "The dynamic scale starts at 2 to this power.", "16"},
    {"fp16.loss_scale_window", kHonoured, "Updates without overflow before the scale doubles.",
     "1000"},
    {"fp16.hysteresis", kHonoured, "Overflows before the scale halves.", "2"},
    {"fp16.consecutive_hysteresis", kHonoured, "Counts only overflows in a row.", "`false`"},
    {"fp16.min_loss_scale", kHonoured, "Overflow at this scale is an error. 0 stands for 2⁻²⁴.",
     "1"},
    {"fp16.type", kMissing,
     "Another type under this block's name. In a GPT-NeoX file, `bfloat16` enables bf16.",
     "fp16 float16"},
    {"fp16.fp16_master_weights_and_grads", kLossy, "fp16 masters."},

    {"bf16", kBlock, "`bf16: true` is short for `enabled: true`."},
    {"bf16.enabled", kHonoured, "bf16 weights over fp32 masters.", "`false`"},
    {"bf16.bf16_master_weights_and_grads", kLossy, "bf16 masters."},
    {"bf16.bf16_optimizer_states", kLossy, "bf16 moments."},
    {"bfloat16", kOldName, "The old spelling of `bf16`, which must agree if both are there.",
     "bf16"},

    {"torch_autocast", kBlock, "Runs the forward pass under `torch.autocast`."},
    {"torch_autocast.enabled", kHonoured, "Switches it on.", "`false`"},
    {"torch_autocast.dtype", kHonoured, "`bf16`, or `fp16`, which brings a dynamic loss scale.",
     "Required"},
    {"torch_autocast.lower_precision_safe_modules", kHonoured, "May name only the default classes.",
     "`torch.nn.Linear`, `Conv1d`, `Conv2d`, `Conv3d`"},
    {"data_types", kBlock, "A type is `fp32`, `bf16`, `fp16`, or one of PyTorch's names for them."},
    {"data_types.grad_accum_dtype", kHonoured,
     "The type in which micro-batches' gradients are added up.", "The weights'"},
    {"data_types.param_dtype", kHonoured, "Must agree with the precision.", "The precision"},
    {"data_types.buffer_dtype", kHonoured, "The type of floating-point buffers.", "Unchanged"},
    {"data_types.keep_in_fp32_modules", kMissing, "Patterns of names to keep in fp32.", "auto"},

    {"zero_optimization", kBlock,
     "Every stage and offload device runs on the same engine: what fits in `overspill.memory` "
     "stays in RAM, and the rest spills. Each `stage3_` key may be written without that "
     "prefix. `zero_optimization: true` is stage 1."},
    {"zero_optimization.zero_hpz_partition_size", kMissing,
     "ZeRO++: a second copy of the weights on each host.", "1 0"},
    {"zero_optimization.zero_quantized_weights", kMissing, "ZeRO++: quantized gathers."},
    {"zero_optimization.zero_quantized_nontrainable_weights", kMissing,
     "ZeRO++: quantized frozen weights."},
    {"zero_optimization.zero_quantized_gradients", kMissing, "ZeRO++: quantized reductions."},
    {"zero_optimization.zeropp_loco_param", kMissing, "ZeRO++: error feedback."},
    {"zero_optimization.mics_shard_size", kMissing, "MiCS: sharding within groups of ranks.",
     "-1 0"},
    {"zero_optimization.mics_hierarchical_params_gather", kMissing, "MiCS: gathers in two levels."},
    {"zero_optimization.zenflow", kMissing, "ZenFlow, which changes the update rule."},

    {"zero_optimization.offload_param", kBlock,
     "Where DeepSpeed keeps the weights. Overspill takes only the folder from it."},
    {"zero_optimization.offload_param.device", kHonoured,
     "`none`, `cpu` or `nvme`. Only `nvme` makes the folder count.", "`none`"},
    {"zero_optimization.offload_param.nvme_path", kHonoured,
     "A folder to spill to, unless `overspill.paths` is set.", "That of `overspill.paths`"},

    {"zero_optimization.offload_optimizer", kBlock,
     "Where DeepSpeed keeps the optimizer state. Overspill takes only the folder from it."},
    {"zero_optimization.offload_optimizer.device", kHonoured,
     "`none`, `cpu` or `nvme`. Only `nvme` makes the folder count.", "`none`"},
    {"zero_optimization.offload_optimizer.nvme_path", kHonoured,
     "A folder to spill to, unless `overspill.paths` is set.", "That of `overspill.paths`"},
    {"zero_optimization.offload_optimizer.super_offload", kMissing, "SuperOffload."},

    {"checkpoint", kBlock, "How DeepSpeed saves."},

    {"tensorboard", kBlock, "A [monitor](deepspeed.md#monitors). It needs `tensorboard`."},
    {"tensorboard.enabled", kHonoured, "Switches it on.", "`false`"},
    {"tensorboard.output_path", kHonoured, "The folder for all jobs.", "The working folder"},
    {"tensorboard.job_name", kHonoured, "The folder in it for this job's event files.",
     "`DeepSpeedJobName`"},
    {"csv_monitor", kBlock, "A [monitor](deepspeed.md#monitors) that writes a file for each tag."},
    {"csv_monitor.enabled", kHonoured, "Switches it on.", "`false`"},
    {"csv_monitor.output_path", kHonoured, "The folder for all jobs.", "The working folder"},
    {"csv_monitor.job_name", kHonoured, "The folder in it for this job's files.",
     "`DeepSpeedJobName`"},
    {"wandb", kBlock, "A [monitor](deepspeed.md#monitors). It needs `wandb`."},
    {"wandb.enabled", kHonoured, "Switches it on.", "`false`"},
    {"wandb.project", kHonoured, "The run's project.", "`deepspeed`"},
    {"wandb.group", kHonoured, "The run's group.", "None"},
    {"wandb.team", kHonoured, "The entity that owns the run.", "W&B's own setting"},
    {"comet", kBlock, "A [monitor](deepspeed.md#monitors). It needs `comet_ml`."},
    {"comet.enabled", kHonoured, "Switches it on.", "`false`"},
    {"comet.samples_log_interval", kHonoured, "The fewest samples between two points of a tag.",
     "100"},
    {"comet.project", kHonoured, "The experiment's project.", "Comet's own setting"},
    {"comet.workspace", kHonoured, "The project's workspace.", "Comet's own setting"},
    {"comet.api_key", kHonoured, "The account's key.", "Comet's own setting"},
    {"comet.experiment_name", kHonoured, "The name that is shown.", "Comet's own setting"},
    {"comet.experiment_key", kHonoured, "Identifies the experiment.", "Comet's own setting"},
    {"comet.online", kHonoured, "With `false`, the experiment goes into a local archive.",
     "Comet's own setting"},
    {"comet.mode", kHonoured, "`create`, `get` or `get_or_create`.", "Comet's own setting"},

    {"pipeline", kBlock, "Pipeline parallelism. A single stage is accepted."},
    {"pipeline.stages", kMissing, "Pipeline parallelism.", "1 0"},
    {"tensor_parallel", kBlock, "Tensor parallelism. A size of 1 is accepted."},
    {"tensor_parallel.autotp_size", kMissing, "Tensor parallelism.", "1 0"},
    {"tensor_parallel.tp_size", kMissing, "Tensor parallelism.", "1 0"},
    {"tensor_parallel.tp", kBlock, "The same, as inference configs write it."},
    {"tensor_parallel.tp.tp_size", kMissing, "Tensor parallelism.", "1 0"},
    {"expert_parallel", kMissing, "Expert parallelism."},
    {"sequence_parallel_size", kMissing, "Sequence parallelism.", "1 0"},
    {"hybrid_engine", kMissing, "Inference kernels during RLHF.", kOffUnlessEnabled},
    {"compile", kMissing, "DeepCompile.", kOffUnlessEnabled},
    {"compression_training", kMissing, "Pruning and quantization during training.",
     kOffUnlessEnabled},
    {"quantize_training", kMissing, "Quantization during training.", kOffUnlessEnabled},
    {"eigenvalue", kMissing, "Scheduling quantization by eigenvalues.", kOffUnlessEnabled},
    {"quantization", kMissing, "Quantized training.", kOffUnlessEnabled},
    {"weight_quantization", kMissing, "Quantized weights for inference."},
    {"sparse_attention", kMissing, "Sparse attention kernels."},
    {"sparse_gradients", kMissing, "Sparse reduction of embeddings' gradients."},
    {"progressive_layer_drop", kMissing, "Skipping layers at random.", kOffUnlessEnabled},
    {"curriculum_learning", kMissing, "Growing sequence lengths.", kOffUnlessEnabled},
    {"data_efficiency", kMissing, "Curricula and token dropping.", kOffUnlessEnabled},
    {"elasticity", kMissing, "Batch sizes that follow the number of ranks.", kOffUnlessEnabled},
    {"autotuning", kMissing, "A search over DeepSpeed's settings.", kOffUnlessEnabled},
    {"nebula", kMissing, "Azure's checkpoint service.", kOffUnlessEnabled},
    {"datastates_ckpt", kMissing, "The DataStates checkpoint writer."},
    {"amp", kMissing, "Apex's mixed precision.", kOffUnlessEnabled},
    {"deterministic_mode", kMissing, "Determinism; call `torch.use_deterministic_algorithms`."},

    {"compute_environment", kForeign, "Marks a file as accelerate's.", "accelerate"},
    {"distributed_type", kForeign, "Marks a file as accelerate's.", "accelerate"},
    {"deepspeed_config", kForeign, "Marks a file as accelerate's.", "accelerate"},
    {"pipe_parallel_size", kForeign, "Marks a file as GPT-NeoX's.", "GPT-NeoX"},
    {"lr_decay_style", kForeign, "Marks a file as GPT-NeoX's.", "GPT-NeoX"},
    {"lr_decay_iters", kForeign, "Marks a file as GPT-NeoX's.", "GPT-NeoX"},
    {"train_iters", kForeign, "Marks a file as GPT-NeoX's.", "GPT-NeoX"},

    // Other tools' files. The first name of each path is the tool's, and is not written in the
    // file.
    {"accelerate.distributed_type", kTranslated,
     "Must be `DEEPSPEED` if it is given. `FSDP`, `MULTI_GPU` and the rest are refused."},
    {"accelerate.mixed_precision", kTranslated,
     "`bf16` or `fp16` enables that block, the latter with `auto_cast` unless the config has "
     "an `fp16` block. `no` changes nothing. `fp8` is refused."},
    {"accelerate.parallelism_config", kTranslated,
     "A tensor, context or sequence parallel size above 1 is refused."},
    {"accelerate.deepspeed_config.deepspeed_config_file", kTranslated,
     "A DeepSpeed config, looked for from the working folder and then from this file's. The "
     R"(keys below fill its `"auto"` and absent keys, and must agree with the rest.)"},
    {"accelerate.deepspeed_config.gradient_accumulation_steps", kTranslated,
     R"(`"auto"` if it and the file are left out.)", "gradient_accumulation_steps"},
    {"accelerate.deepspeed_config.gradient_clipping", kTranslated,
     R"(`"auto"` if left out likewise, so 1.0 unless a trainer fills it, as under accelerate.)",
     "gradient_clipping"},
    {"accelerate.deepspeed_config.zero_stage", kTranslated, "2 if it and the file are left out.",
     "zero_optimization.stage"},
    {"accelerate.deepspeed_config.offload_optimizer_device", kTranslated,
     "The device for the optimizer state.", "zero_optimization.offload_optimizer.device"},
    {"accelerate.deepspeed_config.offload_optimizer_nvme_path", kTranslated, "Its folder.",
     "zero_optimization.offload_optimizer.nvme_path"},
    {"accelerate.deepspeed_config.offload_param_device", kTranslated, "The device for the weights.",
     "zero_optimization.offload_param.device"},
    {"accelerate.deepspeed_config.offload_param_nvme_path", kTranslated, "Its folder.",
     "zero_optimization.offload_param.nvme_path"},
    {"accelerate.deepspeed_config.zero3_save_16bit_model", kTranslated,
     "Saves always hold whole weights.",
     "zero_optimization.stage3_gather_16bit_weights_on_model_save"},
    {"accelerate.deepspeed_config.enable_msamp", kMissing, "fp8 with MS-AMP."},

    {"neox.precision", kTranslated,
     "`bfloat16` or `fp16` enables that block. It must agree with the blocks."},
    {"neox.deepspeed_extra_args", kTranslated, "More DeepSpeed keys."},
    {"neox.weight_decay", kTranslated, "It spares biases and norms. 0.1 if neither key is given.",
     "optimizer.params.weight_decay"},
    {"neox.lr_decay_style", kTranslated,
     "This key or any of the next five makes the schedule `AnnealingLR`, unless the file has a "
     "`scheduler` block.",
     "scheduler.params.lr_decay_style"},
    {"neox.lr_decay_iters", kTranslated, "The schedule's length.",
     "scheduler.params.lr_decay_iters"},
    {"neox.lr_decay_fraction", kTranslated, "The same, as a share of the run.",
     "scheduler.params.lr_decay_fraction"},
    {"neox.warmup", kTranslated, "The ramp's share.", "scheduler.params.warmup"},
    {"neox.min_lr", kTranslated, "The least rate.", "scheduler.params.min_lr"},
    {"neox.train_iters", kTranslated,
     "It counts only without `lr_decay_iters`. Scripts have such a key too, so it takes another of "
     "GPT-NeoX's to bring that tool's defaults.",
     "scheduler.params.total_num_steps"},
    {"neox.use_mup", kMissing, "µP, which gives each layer a rate by its width."},
    {"neox.pipe_parallel_size", kMissing, "Pipeline parallelism.", "1 0"},
    {"neox.model_parallel_size", kMissing, "Tensor parallelism.", "1 0"},
    {"neox.context_parallel_size", kMissing, "Context parallelism.", "1 0"},
    {"neox.moe_expert_parallel_size", kMissing, "Expert parallelism.", "1 0"},
});

// The kTuning keys: a block, and the names in it, separated by spaces.
constexpr auto kNeedless = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"optimizer.", "legacy_fusion"},
    {"optimizer.params.", "foreach fused capturable set_grad_none ns_method"},
    // GPT-NeoX's templates leave `fp16.fp16` and `bf16.bf16` in many files.
    {"fp16.", "fp16"},
    // A step with a gradient that is not finite is always skipped.
    {"bf16.", "bf16 check_grad_overflow immediate_grad_update"},
    // Every stage runs on one engine, which sizes its own buffers and always saves whole weights.
    // find_key() also accepts the stage3_ keys without that prefix.
    {"zero_optimization.",
     "stage overlap_comm contiguous_gradients reduce_scatter allgather_partitions "
     "use_multi_rank_bucket_allreduce reduce_bucket_size allgather_bucket_size sub_group_size "
     "stage3_prefetch_bucket_size stage3_param_persistence_threshold "
     "stage3_model_persistence_threshold stage3_max_live_parameters stage3_max_reuse_distance "
     "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save "
     "stage3_module_granularity_threshold stage3_use_all_reduce_for_fetch_params "
     "stage3_allgather_sequential leaf_module round_robin_gradients legacy_stage1 grad_hooks "
     "compute_grad_norm parameter_alignment retain_gpu_grad_partition_until_step reflow "
     "pipeline_loading_checkpoint elastic_checkpoint load_from_fp32_weights "
     "log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory "
     "ignore_unused_parameters memory_efficient_linear override_module_apply cpu_offload "
     "cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory"},
    {"zero_optimization.offload_param.", "buffer_count pin_memory buffer_size max_in_cpu"},
    {"zero_optimization.offload_optimizer.",
     "buffer_count pin_memory pipeline_read pipeline_write pipeline fast_init ratio "
     "cpuadam_cores_perc"},
    // Every checkpoint loads on any number of ranks, from a folder that all hosts share.
    {"checkpoint.",
     "tag_validation use_node_local_storage checkpoint_serialization writer parallel_write "
     "load_universal"},
    // As in DeepSpeed, the block `activation_checkpointing` alone checkpoints nothing.
    {"",
     "aio activation_checkpointing prescale_gradients gradient_predivide_factor "
     "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer allgather_size disable_allgather "
     "seq_parallel_communication_data_type use_data_before_expert_parallelism vocabulary_size "
     "graph_harvesting disable_python_gc log_level wall_clock_breakdown timers memory_breakdown "
     "dump_state comms_logger flops_profiler"},
    // The keys of the next three blocks count only at a parallel size above 1, which is refused.
    {"pipeline.",
     "partition seed_layers activation_checkpoint_interval pipe_partitioned grad_partitioned "
     "use_reentrant"},
    {"tensor_parallel.",
     "tp_overlap_comm dtype partition_config preset_model keep_module_on_host "
     "vocab_parallel_embedding vocab_parallel_lm_head vocab_parallel_ce_backend"},
    {"tensor_parallel.tp.", "tp_grain_size"},
    {"accelerate.deepspeed_config.",
     "msamp_opt_level zero3_init_flag deepspeed_moe_layer_cls_names deepspeed_multinode_launcher "
     "deepspeed_hostfile deepspeed_exclusion_filter deepspeed_inclusion_filter"},
});

std::string default_of(const Hyperparameter& each) {
  const auto [first, second] = each.config_default.value_or(each.default_value);
  if (each.kind == Hyperparameter::Kind::kBetas) return fmt::format("[{}, {}]", first, second);
  if (each.kind == Hyperparameter::Kind::kAmount) return fmt::format("{}", first);
  return first != 0 ? "`true`" : "`false`";
}

// kKeys and kNeedless, with the names and the hyperparameters of the registered kernels.
struct KeyTable {
  KeyTable() {
    for (const auto& [block, needless] : kNeedless) {
      std::istringstream words{std::string(needless)};
      for (std::string name; words >> name;) {
        keys.push_back({texts.emplace_back(fmt::format("{}{}", block, name)), kTuning, ""});
      }
    }
    std::vector<std::string_view> names;
    for (const Kernel* kernel : kernels()) {
      names.push_back(kernel->name);
      for (const Hyperparameter& each : kernel->hyperparameters) add(each);
    }
    Key& type = *std::ranges::find(keys, "optimizer.type", &Key::path);
    type.meaning = texts.emplace_back(
        fmt::format(fmt::runtime(type.meaning), fmt::format("`{}`", fmt::join(names, "`, `"))));
  }

  void add(const Hyperparameter& wanted) {
    const std::string path = fmt::format("optimizer.params.{}", wanted.name);
    if (wanted.meaning.empty() || std::ranges::count(keys, path, &Key::path) > 0) return;
    std::vector<std::string_view> owners;
    std::vector<std::string> defaults;
    std::set<std::string> distinct;
    for (const Kernel* kernel : kernels()) {
      const auto own =
          std::ranges::find(kernel->hyperparameters, wanted.name, &Hyperparameter::name);
      if (own == kernel->hyperparameters.end() || std::ranges::count(owners, kernel->family) > 0)
        continue;
      owners.push_back(kernel->name);
      defaults.push_back(fmt::format("{} {}", kernel->name, default_of(*own)));
      distinct.insert(default_of(*own));
    }
    keys.insert(
        std::ranges::find(keys, "optimizer.params.weight_decay", &Key::path),
        {texts.emplace_back(path), kHonoured,
         texts.emplace_back(fmt::format("{}: {}.", fmt::join(owners, ", "), wanted.meaning)),
         texts.emplace_back(distinct.size() > 1 ? fmt::format("{}", fmt::join(defaults, "; "))
                                                : default_of(wanted))});
  }

  std::vector<Key> keys{kKeys.begin(), kKeys.end()};
  std::deque<std::string> texts;  // that the keys point into
};

}  // namespace

std::span<const Key> all_keys() {
  static const KeyTable kTable;
  return kTable.keys;
}

}  // namespace overspill
