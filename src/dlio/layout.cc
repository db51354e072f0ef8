#include "dlio/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill::dlio {
namespace {

using FileKind = FileRun::Kind;

constexpr uint64_t kLargestTotal = uint64_t{1} << 62;

[[noreturn]] void refuse_size() {
  throw ConfigError(
      "The workload comes to more than 4 EiB. Check its sizes, layers, ranks and checkpoints.");
}

// The elements of one transformer block: its two norms are whole on every tensor-parallel rank.
// Each tensor is rounded down on its own.
uint64_t block_elements(const Transformer& sizes, uint64_t tensor, uint64_t shards) {
  const uint64_t hidden = sizes.hidden;
  const uint64_t kv_width = checked_product(hidden / sizes.heads, sizes.kv_heads);
  uint64_t elements = 2 * (hidden / shards);
  for (const uint64_t width :
       {hidden + 2 * kv_width, hidden, 2 * sizes.feed_forward, sizes.feed_forward}) {
    elements = checked_sum(elements, checked_product(hidden, width) / tensor / shards);
  }
  return elements;
}

}  // namespace

uint64_t checked_sum(uint64_t left, uint64_t right) {
  if (left > kLargestTotal || right > kLargestTotal - left) refuse_size();
  return left + right;
}

uint64_t checked_product(uint64_t left, uint64_t right) {
  if (left != 0 && right > kLargestTotal / left) refuse_size();
  return left * right;
}

Layout::Layout(Workload workload, std::optional<uint64_t> ranks) : workload_(std::move(workload)) {
  count_ranks(ranks);
  for (const uint64_t bytes : workload_.layer_tensor_bytes) {
    explicit_layer_bytes_ = checked_sum(explicit_layer_bytes_, bytes / workload_.tensor);
  }
  optimizer_bytes_ = optimizer_bytes();
  form_groups();
  if (checked_sum(total_.model_bytes, total_.optimizer_bytes) == 0) {
    throw ConfigError("The workload's checkpoint is empty. Give it layers, or explicit sizes.");
  }
}

void Layout::count_ranks(std::optional<uint64_t> ranks) {
  const uint64_t unit = ranks_per_replica();
  const std::string parallelism = fmt::format("tensor parallelism {} x pipeline parallelism {}",
                                              workload_.tensor, workload_.pipeline);
  ranks_ = ranks.value_or(unit);
  if (ranks_ < 1 || ranks_ > kMostRanks) {
    throw ConfigError(fmt::format("There are {} ranks. Give 1 to {}.", ranks_, kMostRanks));
  }
  replicas_ = workload_.subset_replicas;
  if (replicas_ > 0) {
    if (divide_up(ranks_, unit) <= replicas_) return;
    throw ConfigError(
        fmt::format("{} ranks are no subset of a job of {} ({} x data parallelism {}). Use fewer.",
                    ranks_, unit * replicas_, parallelism, replicas_));
  }
  if (ranks_ % unit != 0) {
    const uint64_t nearest = std::max(unit, round_down(ranks_, unit));
    throw ConfigError(
        fmt::format("The rank count, {}, is not a multiple of {} ({}). Use {} or {} ranks{}.",
                    ranks_, unit, parallelism, nearest, nearest + unit,
                    workload_.old_layout ? ""
                                         : ", or replay a part of the job with "
                                           "checkpoint.mode=subset model.parallelism.data=N"));
  }
  replicas_ = ranks_ / unit;
}

void Layout::form_groups() {
  const auto add = [&](Range ranks, uint64_t copies) {
    const Load load = load_of(ranks.first);
    if (!groups_.empty() && groups_.back().load == load) {
      groups_.back().ranks.count += ranks.count;
    } else {
      groups_.push_back({ranks, copies, load});
    }
    const auto more = [&](uint64_t& total, uint64_t each) {
      total = checked_sum(total, checked_product(each, ranks.count * copies));
    };
    more(total_.model_bytes, load.model_bytes);
    more(total_.optimizer_bytes, load.optimizer_bytes);
    more(total_.files, load.files);
  };
  if (workload_.only_rank_zero) {
    add({0, 1}, 1);
    if (ranks_ > 1) add({1, ranks_ - 1}, 1);
    return;
  }
  // The old layout's replicas are alike. In the current one, all ranks after the first replica are.
  const uint64_t first_replica = std::min(ranks_, ranks_per_replica());
  const bool repeats = workload_.old_layout && workload_.pipeline > 1;
  for (uint64_t rank = 0; rank < first_replica; rank += workload_.tensor) {
    add({rank, std::min(workload_.tensor, first_replica - rank)}, repeats ? replicas_ : 1);
  }
  if (!repeats && ranks_ > first_replica) add({first_replica, ranks_ - first_replica}, 1);
}

bool Layout::derives_layers() const {
  return !workload_.old_layout && workload_.layers > 0 && workload_.layer_tensor_bytes.empty();
}

std::optional<uint64_t> Layout::parameters() const {
  const bool derives_optimizer =
      !workload_.old_layout && workload_.layers > 0 && workload_.optimizer_group_bytes.empty();
  if (!derives_layers() && !derives_optimizer) return std::nullopt;
  const Transformer& sizes = workload_.transformer;
  return checked_sum(checked_product(2 * sizes.vocabulary + 1, sizes.hidden),
                     checked_product(workload_.layers, block_elements(sizes, 1, 1)));
}

Range Layout::layers_of(uint64_t stage) const {
  const bool old = workload_.old_layout;
  const uint64_t count = workload_.layers + (old && workload_.tensor > 1 ? workload_.tensor : 0);
  const uint64_t each = count / workload_.pipeline;
  const uint64_t longer = count % workload_.pipeline;
  Range layers{(old ? 0 : 1) + stage * each + std::min(stage, longer),
               each + (stage < longer ? 1 : 0)};
  if (derives_layers()) {
    if (stage == 0) layers = {0, layers.count + 1};          // the embedding
    if (stage + 1 == workload_.pipeline) layers.count += 2;  // the output head and the last norm
  }
  return layers;
}

std::vector<FileRun> Layout::layer_runs(uint64_t stage) const {
  const Range held = layers_of(stage);
  if (!derives_layers()) {
    if (held.count == 0 || workload_.layer_tensor_bytes.empty()) return {};
    return {{FileKind::kLayer, explicit_layer_bytes_, held}};
  }
  const Transformer& sizes = workload_.transformer;
  const uint64_t shards = workload_.zero_stage == 3 ? replicas_ : 1;
  const uint64_t table =
      checked_product(sizes.vocabulary, sizes.hidden) / workload_.tensor / shards;
  const uint64_t blocks = workload_.layers;
  const std::array<std::pair<Range, uint64_t>, 4> model{{
      {{0, 1}, table},
      {{1, blocks}, block_elements(sizes, workload_.tensor, shards)},
      {{blocks + 1, 1}, table},
      {{blocks + 2, 1}, sizes.hidden / shards},
  }};
  std::vector<FileRun> runs;
  for (const auto& [layers, elements] : model) {
    const uint64_t first = std::max(layers.first, held.first);
    const uint64_t last = std::min(layers.last(), held.last());
    if (first > last) continue;
    runs.push_back({FileKind::kLayer,
                    checked_product(elements, workload_.model_element_bytes),
                    {first, last - first + 1}});
  }
  return runs;
}

std::optional<uint64_t> Layout::optimizer_bytes() const {
  if (!workload_.optimizer_group_bytes.empty()) {
    uint64_t sum = 0;
    for (const uint64_t bytes : workload_.optimizer_group_bytes) sum = checked_sum(sum, bytes);
    return checked_product(3, sum);
  }
  const uint64_t share =
      parameters().value_or(0) / ranks_per_replica() / (workload_.zero_stage > 0 ? replicas_ : 1);
  if (share == 0) return std::nullopt;
  return checked_product(checked_sum(share, 5 * workload_.transformer.hidden),
                         3 * workload_.optimizer_element_bytes);
}

std::vector<FileRun> Layout::runs_of(uint64_t rank) const {
  const bool old = workload_.old_layout;
  const uint64_t zero = workload_.zero_stage;
  const bool first_replica = rank < ranks_per_replica();
  if (old ? workload_.only_rank_zero && rank > 0 : zero == 0 && !first_replica) return {};

  std::vector<FileRun> runs;
  if (workload_.blob_bytes > 0) runs.push_back({FileKind::kBlob, workload_.blob_bytes});
  if (old && optimizer_bytes_) runs.push_back({FileKind::kOptimizer, *optimizer_bytes_});
  if (old || first_replica || zero == 3) {
    const std::vector<FileRun> layers = layer_runs(rank / workload_.tensor % workload_.pipeline);
    if (old || (zero > 0 && workload_.pipeline > 1)) {
      runs.insert(runs.end(), layers.begin(), layers.end());
    } else if (!layers.empty()) {
      uint64_t bytes = 0;
      for (const FileRun& run : layers) {
        bytes = checked_sum(bytes, checked_product(run.size_bytes, run.layers.count));
      }
      runs.push_back({FileKind::kModel, bytes});
    }
  }
  if (!old && optimizer_bytes_) runs.push_back({FileKind::kOptimizer, *optimizer_bytes_});
  return runs;
}

Load Layout::load_of(uint64_t rank) const {
  Load load;
  for (const FileRun& run : runs_of(rank)) {
    uint64_t& bytes = run.kind == FileKind::kOptimizer ? load.optimizer_bytes : load.model_bytes;
    bytes = checked_sum(bytes, checked_product(run.size_bytes, run.layers.count));
    load.files += run.layers.count;
  }
  return load;
}

std::vector<PlannedFile> Layout::files_of(uint64_t rank, uint64_t step) const {
  const std::filesystem::path folder = folder_of(step);
  std::vector<PlannedFile> files;
  for (const FileRun& run : runs_of(rank)) {
    for (uint64_t layer = run.layers.first; layer <= run.layers.last(); ++layer) {
      files.push_back({folder / name_of(run.kind, layer, rank, step), run.size_bytes});
    }
  }
  return files;
}

std::string Layout::folder_of(uint64_t step) const {
  return workload_.old_layout ? "" : fmt::format("global_epoch1_step{}", step);
}

std::string Layout::name_of(FileKind kind, uint64_t layer, uint64_t rank, uint64_t step) const {
  if (workload_.old_layout) {
    if (kind == FileKind::kLayer) return fmt::format("layer-{}-1-{}-{}.pt", layer, step, rank);
    return fmt::format("{}-1-{}-{}.pt", kind == FileKind::kBlob ? "model" : "optimizer", step,
                       rank);
  }
  const uint64_t part = rank % ranks_per_replica();
  if (kind == FileKind::kBlob) return fmt::format("model_states-{}.pt", rank);
  if (kind == FileKind::kLayer)
    return fmt::format("layer_{}-model_{}_model_states.pt", layer, part);
  if (kind == FileKind::kModel && (workload_.zero_stage == 1 || workload_.zero_stage == 2)) {
    return fmt::format("model_{}_model_states.pt", part);
  }
  return fmt::format("zero_pp_rank_{}_mp_rank_{}_{}_states.pt", rank / ranks_per_replica(), part,
                     kind == FileKind::kModel ? "model" : "optim");
}

}  // namespace overspill::dlio
