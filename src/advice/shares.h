// One rank's part of a planned job.
#pragma once

#include <cstdint>
#include <vector>

#include "overspill/plan.h"
#include "store/budget.h"

namespace overspill {

// What the rank stores for a weight, in whole pages.
struct WeightShare {
  uint64_t weight_bytes = 0;
  uint64_t gradient_bytes = 0;
  uint64_t carry_bytes = 0;
  std::vector<uint64_t> state_bytes;
};

// So many micro-steps' gradients are summed with no carry.
constexpr uint64_t kPlainMicroSteps = 2;
bool has_carry(const PlannedJob& job, const PlannedWeight& weight);

// Rank 0's, which is the largest.
WeightShare share_of(const PlannedJob& job, const PlannedWeight& weight);
Demand demand_of(const PlannedJob& job);
Footprint footprint_of(const PlannedJob& job);

}  // namespace overspill
