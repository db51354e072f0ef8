#include "dlio/presets.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "config/text.h"
#include "dlio/team.h"
#include "overspill/error.h"

namespace overspill::dlio {
namespace {

struct Sizes {
  std::string_view name;
  uint64_t ranks, tensor, pipeline, zero_stage, layers, hidden, feed_forward, heads, kv_heads;
};

// The figures of mlcommons/storage, at commit caa90c9.
constexpr auto kPresets = std::to_array<Sizes>({
    {"llama3-8b", 8, 1, 1, 3, 32, 4096, 14336, 32, 8},
    {"llama3-70b", 64, 8, 1, 3, 80, 8192, 28672, 128, 8},
    {"llama3-405b", 512, 8, 32, 1, 126, 16384, 53248, 128, 8},
    {"llama3-1t", 1024, 8, 64, 1, 128, 25872, 98304, 192, 32},
});

Json keys_of(const Sizes& sizes) {
  return {{"model.name", sizes.name},
          {"model.type", "transformer"},
          {"model.num_layers", sizes.layers},
          {"model.parallelism.tensor", sizes.tensor},
          {"model.parallelism.pipeline", sizes.pipeline},
          {"model.parallelism.zero_stage", sizes.zero_stage},
          {"model.transformer.vocab_size", 128256},
          {"model.transformer.hidden_size", sizes.hidden},
          {"model.transformer.ffn_hidden_size", sizes.feed_forward},
          {"model.transformer.num_attention_heads", sizes.heads},
          {"model.transformer.num_kv_heads", sizes.kv_heads},
          {"checkpoint.checkpoint_folder", fmt::format("checkpoints/{}", sizes.name)},
          {"checkpoint.time_between_checkpoints", 5},
          {"checkpoint.num_checkpoints_write", 10},
          {"checkpoint.num_checkpoints_read", 10},
          {"checkpoint.fsync", true}};
}

}  // namespace

std::optional<Preset> find_preset(const std::filesystem::path& name) {
  std::error_code error;
  // --path may have made a folder of the name.
  if (std::filesystem::is_regular_file(name, error)) return std::nullopt;
  std::string text = folded(name.string());
  std::ranges::replace(text, '_', '-');
  const auto* const found = std::ranges::find(kPresets, text, &Sizes::name);
  if (found != kPresets.end()) {
    return Preset{parse_json_document(keys_of(*found).dump(), text), found->ranks};
  }
  if (text.starts_with("llama") && text.find_first_of("./") == std::string::npos) {
    throw ConfigError(fmt::format(R"("{}" is neither a file nor one of the workloads {}.)",
                                  excerpt(name.string()), preset_names()));
  }
  return std::nullopt;
}

std::string preset_names() {
  std::string names;
  for (const Sizes& each : kPresets) names.append(names.empty() ? "" : ", ").append(each.name);
  return names;
}

}  // namespace overspill::dlio
