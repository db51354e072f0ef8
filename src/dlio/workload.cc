#include "dlio/workload.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/spelling.h"
#include "config/text.h"
#include "dlio/keys.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill::dlio {
namespace {

constexpr int64_t kMostLayers = 100'000;
constexpr int64_t kMostCheckpoints = 100'000;
constexpr int64_t kLargestValue = int64_t{1} << 52;  // no larger number rounds to it in a double
constexpr double kLongestPauseSeconds = 86'400;
constexpr uint64_t kDefaultBlobBytes = 10240;

uint64_t positive(const Setting& setting, uint64_t otherwise, int64_t most = kLargestValue) {
  return setting.integer(1, most).value_or(otherwise);
}

// DLIO takes a negative number for none.
uint64_t count_or_none(const Setting& setting, uint64_t otherwise, int64_t most) {
  if (!setting.is_set()) return otherwise;
  return setting.value().number().value_or(0) < 0 ? 0 : *setting.integer(0, most);
}

uint64_t byte_count(const Setting& setting, uint64_t otherwise) {
  if (!setting.is_set() || setting.value().number()) {
    return count_or_none(setting, otherwise, kLargestValue);
  }
  try {
    return parse_size(setting.value().text);
  } catch (const ConfigError&) {
    setting.expected("a number of bytes, or a size such as 512MiB");
  }
}

std::vector<uint64_t> byte_counts(const Setting& list) {
  std::vector<uint64_t> counts;
  for (const Setting& item : list.items()) {
    const std::string& text = item.value().text;
    // [1,048,576] is three numbers.
    if (text.size() == 3 && text[0] == '0' && text.find_first_not_of("0123456789") == text.npos) {
      item.expected("numbers without leading zeros or thousands separators");
    }
    if (!item.is_set()) item.expected("a number of bytes");
    counts.push_back(byte_count(item, 0));
  }
  return counts;
}

std::string text_of(const Setting& setting, const std::string& otherwise) {
  if (!setting.is_set()) return otherwise;
  if (setting.value().text.empty()) setting.expected("a name");
  return setting.value().text;
}

uint64_t element_bytes(const Setting& setting, uint64_t otherwise) {
  constexpr std::array<uint64_t, 6> kBytes{1, 1, 2, 2, 4, 8};
  const auto index = setting.choice({"int8", "uint8", "fp16", "bf16", "fp32", "fp64"});
  return index ? kBytes.at(*index) : otherwise;
}

bool only_rank_zero(const WorkloadKeys& keys) {
  return keys["checkpoint.type"].choice({"rank_zero", "all_ranks"}).value_or(0) == 0;
}

void read_old_model(const WorkloadKeys& keys, Workload& workload) {
  workload.layers = positive(keys["checkpoint.num_layers"], 1, kMostLayers);
  workload.tensor = positive(keys["checkpoint.tensor_parallelism"], 1, kMostLayers);
  workload.pipeline = positive(keys["checkpoint.pipeline_parallelism"], 1, kMostLayers);
  for (const char* key : {"checkpoint.tensor_parallelism", "checkpoint.pipeline_parallelism"}) {
    if (workload.layers % positive(keys[key], 1) == 0) continue;
    keys[key].fail(fmt::format(
        "is {}, which does not divide checkpoint.num_layers ({}). The old layout needs it to.",
        keys[key].value().describe(), workload.layers));
  }
  workload.blob_bytes = byte_count(keys["checkpoint.model_size"], kDefaultBlobBytes);
  workload.optimizer_group_bytes = byte_counts(keys["checkpoint.optimization_groups"]);
  const Setting tensors = keys["checkpoint.layer_parameters"];
  workload.layer_tensor_bytes =
      tensors.is_set() ? byte_counts(tensors) : std::vector<uint64_t>{17371, 24740228};
  workload.only_rank_zero = only_rank_zero(keys);
  if (workload.only_rank_zero && !keys["checkpoint.type"].is_set()) {
    workload.notes.emplace_back(
        "Only rank 0 writes, which is the old layout's default. checkpoint.type=all_ranks changes "
        "that.");
  }
}

void read_current_model(const WorkloadKeys& keys, Workload& workload) {
  const Setting pipeline = keys["model.parallelism.pipeline"];
  workload.layers = count_or_none(keys["model.num_layers"], 0, kMostLayers);
  workload.tensor = positive(keys["model.parallelism.tensor"], 1, kMostRanks);
  workload.pipeline = positive(pipeline, 1, kMostLayers);
  workload.zero_stage = keys["model.parallelism.zero_stage"].integer(0, 3).value_or(0);
  if (workload.layers > 0 && workload.layers < workload.pipeline) {
    pipeline.fail(fmt::format("is {}, but model.num_layers is {}. Each stage needs a layer.",
                              workload.pipeline, workload.layers));
  }
  if (workload.zero_stage == 3 && workload.pipeline > 1) {
    pipeline.fail(fmt::format("is {}, but ZeRO stage 3 has no pipeline. Write 1, or a lower stage.",
                              workload.pipeline));
  }

  Transformer& sizes = workload.transformer;
  sizes.vocabulary = positive(keys["model.transformer.vocab_size"], sizes.vocabulary);
  sizes.hidden = positive(keys["model.transformer.hidden_size"], sizes.hidden);
  sizes.feed_forward = positive(keys["model.transformer.ffn_hidden_size"], sizes.feed_forward);
  sizes.heads = positive(keys["model.transformer.num_attention_heads"], sizes.heads);
  sizes.kv_heads = positive(keys["model.transformer.num_kv_heads"], sizes.kv_heads);
  workload.model_element_bytes = element_bytes(keys["model.model_datatype"], 2);
  workload.optimizer_element_bytes = element_bytes(keys["model.optimizer_datatype"], 4);

  workload.layer_tensor_bytes = byte_counts(keys["model.layer_parameters"]);
  workload.optimizer_group_bytes = byte_counts(keys["model.optimization_groups"]);
  const std::string type = folded(text_of(keys["model.type"], ""));
  const uint64_t blob_bytes = byte_count(keys["model.model_size_bytes"], kDefaultBlobBytes);
  workload.blob_bytes = type == "transformer" ? 0 : blob_bytes;
  if (type != "transformer" && edit_distance(type, "transformer") <= 2) {
    workload.notes.push_back(fmt::format(
        R"(model.type is "{}", not "transformer", so model.model_size_bytes is written too.)",
        type));
  }
  if (workload.layers == 0) {
    workload.notes.emplace_back("No layer is written, because model.num_layers gives none.");
  }
}

void read_mode(const WorkloadKeys& keys, Workload& workload) {
  const Setting mode = keys["checkpoint.mode"];
  const Setting data = keys["model.parallelism.data"];
  const bool subset = mode.choice({"default", "subset"}) == 1;
  workload.subset_replicas = count_or_none(data, 0, kMostRanks);
  if (subset && workload.subset_replicas == 0) {
    mode.fail(
        "is subset, which needs the whole job's data parallelism. Set model.parallelism.data, in "
        "the current key layout.");
  }
  if (!subset && workload.subset_replicas > 0) {
    data.fail(
        "is only for subset mode; otherwise it follows from the rank count. Remove it, or set "
        "checkpoint.mode=subset.");
  }
}

void read_rounds(const WorkloadKeys& keys, Workload& workload) {
  const Setting writes = keys["checkpoint.num_checkpoints_write"];
  const Setting reads = keys["checkpoint.num_checkpoints_read"];
  // A training workload has neither key, and is still worth replaying once.
  workload.reads = count_or_none(reads, writes.is_set() ? 0 : 1, kMostCheckpoints);
  const bool reads_only = reads.is_set() && workload.reads > 0;
  workload.writes = count_or_none(writes, reads_only ? 0 : 1, kMostCheckpoints);
  if (workload.writes > 0 && workload.reads > workload.writes) {
    reads.fail(fmt::format("is {}, but checkpoint.num_checkpoints_write is {}. Lower it too.",
                           workload.reads, workload.writes));
  }
  if (workload.writes > 0 && workload.reads == 0 && !reads.is_set()) {
    workload.notes.emplace_back("Nothing is read back: checkpoint.num_checkpoints_read is unset.");
  }

  if (const Setting pause = keys["checkpoint.time_between_checkpoints"]; pause.is_set()) {
    const double seconds = pause.value().number().value_or(INFINITY);
    if (seconds > kLongestPauseSeconds) pause.expected("a number of seconds, at most a day's");
    workload.pause_seconds = std::max(seconds, 0.0);
  }
  workload.fsync = keys["checkpoint.fsync"].flag().value_or(false);
  workload.rank_shift = keys["checkpoint.recovery_rank_shift"].flag().value_or(false);
}

void read_folder(const WorkloadKeys& keys, Workload& workload) {
  const Setting folder = keys["checkpoint.checkpoint_folder"];
  const std::string text = text_of(folder, workload.folder);
  if (text.find("${") != std::string::npos || text.find("://") != std::string::npos ||
      text.find('\0') != std::string::npos) {
    folder.expected("the plain path of a folder, not a URL or an interpolation");
  }
  workload.folder = text;
  (void)keys["storage.storage_type"].choice({"local_fs", "parallel_fs", "direct_fs"});
}

// A key is listed only if it asks for something that does not happen.
void note_ignored(const WorkloadKeys& keys, Workload& workload) {
  std::vector<std::string> ignored = keys.ignored();
  const auto unless = [&](const char* key, bool always, const char* reason) {
    if (keys[key].flag() == !always) ignored.push_back(fmt::format("{} ({})", key, reason));
  };
  unless("workflow.train", false, "only checkpoints are replayed");
  unless("workflow.generate_data", false, "no data set is needed");
  unless("workflow.checkpoint", true, "they are always replayed");
  unless("checkpoint.rank_sync", true, "the clock always waits for all ranks");
  unless("checkpoint.randomize_tensor", true, "the data is always random");
  if (folded(text_of(keys["framework"], "pytorch")) != "pytorch") {
    ignored.emplace_back("framework (the files are laid out as PyTorch's)");
  }
  if (keys["model.model_size"].is_set()) {
    ignored.emplace_back("model.model_size (as in DLIO; the key is model.model_size_bytes)");
  }
  if (!workload.old_layout && keys["checkpoint.type"].is_set()) {
    (void)only_rank_zero(keys);
    ignored.emplace_back("checkpoint.type (the ZeRO stage says who writes)");
  }
  if (!workload.old_layout && keys["model.model_size_bytes"].is_set() &&
      folded(text_of(keys["model.type"], "")) == "transformer") {
    ignored.emplace_back("model.model_size_bytes (model.type is transformer)");
  }
  if (!ignored.empty()) {
    workload.notes.push_back(fmt::format("Ignored: {}.", fmt::join(ignored, ", ")));
  }
}

}  // namespace

Workload read_workload(ConfigDocument file, std::span<const std::string> overrides) {
  const WorkloadKeys keys(std::move(file), overrides);
  Workload workload;
  workload.name = excerpt(text_of(keys["model.name"], text_of(keys["model"], workload.name)));
  workload.old_layout = keys.old_layout();
  workload.old_layout ? read_old_model(keys, workload) : read_current_model(keys, workload);
  read_mode(keys, workload);
  read_rounds(keys, workload);
  read_folder(keys, workload);
  note_ignored(keys, workload);
  return workload;
}

}  // namespace overspill::dlio
