#include "advice/shards.h"

#include <algorithm>
#include <numeric>

#include "overspill/file.h"
#include "overspill/optimizer.h"
#include "overspill/ranks.h"

namespace overspill {

bool has_carry(const PlannedJob& job, const PlannedWeight& weight) {
  return job.accumulation > kPlainMicroSteps && weight.gradient_type &&
         element_bytes(*weight.gradient_type) == 2;
}

WeightShard stored_shard(const PlannedJob& job, const PlannedWeight& weight) {
  const uint64_t count = std::min(weight.count, shard_length(weight.count, job.ranks));
  const auto bytes = [count](DType type) {
    return round_up(count * element_bytes(type), kIoAlignment);
  };
  if (!weight.gradient_type) return {bytes(weight.type), 0, 0, {}};
  std::vector<uint64_t> state(weight.moments, bytes(moment_type(weight.type)));
  if (const auto remainder = remainder_type(weight.type)) state.push_back(bytes(*remainder));
  if (weight.has_8bit_state && weight.moments >= 2) {
    state[0] = state[1] =
        round_up(find_format("first_moment_8bit").size_bytes(count), kIoAlignment);
    if (weight.type == DType::kBFloat16) state.back() = bytes(DType::kByte);
  }
  const uint64_t gradient_bytes = bytes(*weight.gradient_type);
  return {bytes(weight.type), gradient_bytes, has_carry(job, weight) ? gradient_bytes : 0, state};
}

Demand demand_of(const PlannedJob& job) {
  uint64_t largest = 0;
  for (const PlannedWeight& weight : job.weights) {
    const DType gradient_type = weight.gradient_type.value_or(weight.type);
    largest = std::max(
        largest, weight.count * std::max(element_bytes(weight.type), element_bytes(gradient_type)));
  }
  const bool caches_in_ram = job.ranks > 1 && !job.on_gpu;
  return {largest, 0, caches_in_ram ? least_cache_bytes(largest) : 0, job.local_ranks};
}

Footprint footprint_of(const PlannedJob& job) {
  Footprint sums{.wished_window_bytes = job.wished_window_bytes};
  for (const PlannedWeight& weight : job.weights) {
    const auto [weight_bytes, gradient_bytes, carry_bytes, state] = stored_shard(job, weight);
    sums.weight_bytes += weight_bytes;
    sums.paged_bytes += weight_bytes + gradient_bytes;
    sums.total_bytes +=
        std::reduce(state.begin(), state.end(), weight_bytes + gradient_bytes + carry_bytes);
  }
  return sums;
}

}  // namespace overspill
