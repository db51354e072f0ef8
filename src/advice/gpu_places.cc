#include "advice/gpu_places.h"

#include <numeric>

#include "advice/shards.h"
#include "store/device_budget.h"

namespace overspill {
namespace {

BytesByKind needs_of(const PlannedJob& job, const PlannedWeight& weight) {
  const uint64_t whole_bytes = weight.count * element_bytes(weight.type);
  if (!weight.gradient_type) return {whole_bytes, 0, 0, 0, 0};
  const WeightShard shard = stored_shard(job, weight);
  const bool is_sharded = job.ranks > 1;  // no update writes the whole weight then
  const uint64_t state_bytes = std::reduce(shard.state_bytes.begin(), shard.state_bytes.end());
  return {is_sharded ? whole_bytes : 0, is_sharded ? shard.weight_bytes : whole_bytes,
          shard.gradient_bytes, state_bytes, shard.carry_bytes};
}

}  // namespace

GpuPlaces gpu_places_of(const PlannedJob& job) {
  GpuPlaces places{.by_weight = std::vector<GpuPlace>(job.weights.size())};
  if (!job.on_gpu) return places;
  BytesByKind total{};
  for (const PlannedWeight& weight : job.weights) {
    const BytesByKind needs = needs_of(job, weight);
    for (size_t kind = 0; kind < total.size(); ++kind) total.at(kind) += needs.at(kind);
  }
  BytesByKind left = share_device(job.device_resident_bytes, total);
  // Where a weight is updated does not depend on the carries. The state that they push out of the
  // GPU crosses the link once a step, which is left out here.
  const auto states = static_cast<size_t>(Kind::kState);
  total[static_cast<size_t>(Kind::kCarry)] = 0;
  left[states] = share_device(job.device_resident_bytes, total)[states];
  const auto gradients = static_cast<size_t>(Kind::kGradient);
  const bool has_all_gradients = left[gradients] == total[gradients];

  for (size_t i = 0; i < job.weights.size(); ++i) {
    const BytesByKind needs = needs_of(job, job.weights[i]);
    const auto take = [&](Kind kind) {
      const uint64_t size_bytes = needs.at(static_cast<size_t>(kind));
      uint64_t& room_bytes = left.at(static_cast<size_t>(kind));
      if (size_bytes > room_bytes) return false;
      room_bytes -= size_bytes;
      places.resident_bytes += size_bytes;
      return true;
    };
    GpuPlace& place = places.by_weight[i];
    const bool has_whole = take(Kind::kFrozen);
    const bool has_trained = take(Kind::kTrained);
    place.has_weight = has_whole && (has_trained || job.ranks > 1);
    if (!job.weights[i].gradient_type) continue;
    place.has_state = has_all_gradients && !job.weights[i].is_eager && take(Kind::kState);
    place.has_gradient = (place.has_state || job.ranks == 1) && take(Kind::kGradient);
    place.has_carry = take(Kind::kCarry);
    const auto [frozen, trained, gradient, state, carry] = needs;
    (place.has_state ? places.gpu_update_bytes : places.host_update_bytes) +=
        2 * (trained + state) + gradient;
  }
  return places;
}

}  // namespace overspill
