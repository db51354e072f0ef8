// Where a planned job's tensors stay, as `Tier` in the device cache decides it.
#pragma once

#include <cstdint>
#include <vector>

#include "overspill/plan.h"

namespace overspill {

// For one weight: what stays on the GPU.
struct GpuPlace {
  bool has_weight = false;
  bool has_gradient = false;
  bool has_state = false;  // and so the update runs there
  bool has_carry = false;
};

struct GpuPlaces {
  std::vector<GpuPlace> by_weight;
  uint64_t resident_bytes = 0;
  uint64_t gpu_update_bytes = 0;
  uint64_t host_update_bytes = 0;
};

// Nothing stays unless the job is on a GPU. On several ranks, all but the weight are shards.
GpuPlaces gpu_places_of(const PlannedJob& job);

}  // namespace overspill
