// Joins what the ranks have written into one manifest.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

#include "checkpoint/writer.h"
#include "overspill/error.h"

namespace overspill {
namespace {

struct RankRange {
  uint64_t begin;
  uint64_t end;
  size_t rank;
};

std::string describe(const TensorInfo& info) {
  return fmt::format("{} [{}]", info.dtype, fmt::join(info.shape, ", "));
}

void check_ranges(const std::string& name, uint64_t count, std::vector<RankRange>& ranges,
                  size_t ranks) {
  std::ranges::sort(ranges, {}, [](const RankRange& range) {
    return std::tie(range.begin, range.end, range.rank);
  });
  ranges.push_back({count, count, 0});  // shows a gap at the end
  RankRange last{0, 0, 0};
  for (const RankRange& range : ranges) {
    if (range.begin < last.end) {
      throw CheckpointError(
          fmt::format("Both rank {} and rank {} gave element {} of {:.200}. Give each element on "
                      "one rank only.",
                      last.rank, range.rank, range.begin, name));
    }
    if (range.begin > last.end) {
      throw CheckpointError(
          fmt::format("Elements {} to {} of {:.200} are missing, from the shard of rank {} on. "
                      "Save the same tensors on all ranks.",
                      last.end, range.begin, name, last.end / shard_length(count, ranks)));
    }
    last = range;
  }
}

bool is_8bit_state(const std::pair<const std::string, TensorInfo>& tensor) {
  const auto& [name, info] = tensor;
  return (name.starts_with("remainder/") && info.dtype == "I8") ||
         name.starts_with("optimizer/exp_avg_codes/");
}

}  // namespace

Manifest merge_rank_manifests(std::vector<Manifest> rank_manifests) {
  Manifest whole;
  for (const Manifest& each : rank_manifests) {
    if (std::ranges::any_of(each.tensors, is_8bit_state) ||
        std::ranges::any_of(each.files, repeats_a_tensor)) {
      whole.version = 2;
    }
  }
  std::map<std::string, std::vector<RankRange>> ranges;
  for (size_t rank = 0; rank < rank_manifests.size(); ++rank) {
    for (const auto& [name, info] : rank_manifests[rank].tensors) {
      const TensorInfo& first = whole.tensors.try_emplace(name, info).first->second;
      if (info == first) continue;
      throw CheckpointError(fmt::format(
          "{:.200} is {} on rank {}, but {} on rank {}. Save the same tensors on all ranks.", name,
          describe(info), rank, describe(first), ranges.at(name).front().rank));
    }
    for (FileRecord& file : rank_manifests[rank].files) {
      for (const Piece& piece : file.pieces) {
        ranges[piece.tensor].push_back({piece.begin, piece.end, rank});
      }
      whole.files.push_back(std::move(file));
    }
  }
  for (const auto& [name, info] : whole.tensors) {
    check_ranges(name, info.count(), ranges[name], rank_manifests.size());
  }
  return whole;
}

}  // namespace overspill
