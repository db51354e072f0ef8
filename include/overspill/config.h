// A DeepSpeed config with its optional `overspill` section, checked and with defaults filled in.
// Bad input throws ConfigError, which names the file, the line, the key and the cure.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "overspill/dtype.h"
#include "overspill/io_queue.h"
#include "overspill/loss_scaler.h"
#include "overspill/optimizer.h"
#include "overspill/schedule.h"

namespace overspill {

struct ConfigDocument;
struct ConfigValue;

// total = micro * accumulation * ranks. The first two are unknown if the config gives neither.
struct BatchSizes {
  std::optional<int64_t> total;
  std::optional<int64_t> micro;
  int64_t accumulation = 1;
};

// The sizes as written. Those left out depend on the number of ranks.
struct BatchConfig {
  std::optional<int64_t> total;
  std::optional<int64_t> micro;
  std::optional<int64_t> accumulation;
  std::string origin;  // where `total` was written, for errors

  // Throws ConfigError if the sizes do not fit together.
  [[nodiscard]] BatchSizes resolve(int64_t world_size) const;
};

struct OptimizerConfig {
  std::string name;  // a kernel's, "Adafactor" or "Muon"
  // For the last two it is an AdamW's, with their `lr` and `weight_decay`. Muon gives it to the
  // weights that are not hidden matrices.
  UpdateRule rule;
  std::map<std::string, double> options;  // Muon's: momentum, and muon_lr and adam_lr if given
  bool lr_given = false;
  bool spares_biases_and_norms = false;  // from the weight decay
};

struct Config {
  std::optional<uint64_t> memory_bytes;
  std::vector<std::string> paths;
  std::optional<IoBackend> io;
  std::optional<uint64_t> io_block_bytes;  // the three io_ sizes mean what they do in IoTuning
  std::optional<int64_t> io_depth;
  std::optional<int64_t> io_threads;
  std::optional<bool> activations_on_disk;
  std::optional<bool> has_8bit_state;   // `optimizer_state`
  std::optional<bool> interleaves;      // `accumulation`; none for `auto`
  std::optional<std::string> timeline;  // a file
  std::optional<std::string> device;    // "auto", "cpu" or "cuda"
  std::optional<uint64_t> device_memory_bytes;
  std::optional<double> rank_timeout_seconds;

  std::optional<DType> precision;  // 16-bit weights over fp32 masters
  bool fp16_auto_cast = false;
  LossScaleConfig loss_scale;  // a fixed 1 unless something is computed in fp16
  std::optional<DType> grad_accum_dtype;
  std::optional<DType> buffer_dtype;
  std::optional<DType> autocast_dtype;
  std::optional<DType> communication_dtype;  // fp32 or the weights' type

  int zero_stage = 0;  // only to answer scripts that ask: every stage runs on the same engine
  BatchConfig batch;
  double gradient_clipping = 1;  // 0 is off
  bool managed_gradient_accumulation = true;
  bool dataloader_drop_last = false;
  std::optional<int64_t> steps_per_print;
  std::optional<OptimizerConfig> optimizer;
  std::optional<ScheduleConfig> schedule;

  // For the caller to show: the reader prints nothing.
  std::vector<std::string> warnings;
  std::string needless_note;       // one line with the keys that have no effect; may be empty
  std::vector<std::string> notes;  // further lines for the log

  // The sources of this config. Each document overrides the earlier ones.
  std::vector<std::shared_ptr<const ConfigDocument>> documents;
  std::shared_ptr<const ConfigValue> effective;

  // The value at a path such as "bf16.enabled" as JSON, however it was spelt. Nothing if absent.
  [[nodiscard]] std::optional<std::string> written(std::string_view path) const;
  // All documents merged into one plain DeepSpeed config. Reading that gives an equal Config.
  [[nodiscard]] std::string to_json() const;
  [[nodiscard]] std::string name() const;  // in messages: usually the file's
};

// A value that the caller has too, such as a trainer's learning rate.
struct ConfigArgument {
  std::string key;  // a path such as "optimizer.params.lr"
  std::string json;
  std::string name;        // the caller's, for messages
  bool must_match = true;  // a different value in the config is an error; else that value wins
  bool supplies = false;   // an absent key takes the value too
};

// Reads JSON, Hjson or YAML: a DeepSpeed config, or a larger file that holds one. If there is no
// such file, the name may be the JSON itself, plain or in base64.
Config read_config(const std::filesystem::path& file);

// For JSON that a program wrote: messages give no line numbers.
Config config_from_json(std::string_view json, std::string name = "config");

// Lays the keys of `json` over those that `base` was read from. A null or "auto" changes nothing.
Config with_overrides(const Config& base, std::string_view json);

// Fills each "auto" that an argument stands for, anew if it was filled before. One ConfigError
// lists all the mismatches, a line for each. An argument that is null changes nothing.
Config with_arguments(const Config& base, const std::vector<ConfigArgument>& arguments);

// Every key with its default and its meaning, in Markdown.
std::string config_keys_page();

struct MemoryLimits {
  uint64_t total_bytes = 0;
  // What the machine and every enclosing cgroup have left, counting file cache as free.
  uint64_t available_bytes = 0;
  std::optional<uint64_t> cgroup_limit_bytes;  // the lowest, if it is below the total

  [[nodiscard]] uint64_t default_budget_bytes() const { return available_bytes / 2; }
};

// `root` is the folder that holds proc/ and sys/. Without /proc, memory_limits() returns nothing
// and default_memory_bytes() throws ConfigError.
std::optional<MemoryLimits> memory_limits(const std::filesystem::path& root = "/");
uint64_t default_memory_bytes(const std::filesystem::path& root = "/");

// A folder in the user's cache. It may not exist yet.
std::filesystem::path default_path();

}  // namespace overspill
