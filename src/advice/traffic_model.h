// Runs a planned job dry: its requests pass through the device cache's Residency, if it has a
// device cache, and then through the engine's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "overspill/plan.h"
#include "store/budget.h"
#include "store/residency.h"

namespace overspill {

struct Request {
  enum class Kind : uint8_t { kWeight, kGradient, kCarry, kEndOfPass, kEndOfStep };

  Kind kind;
  size_t weight = 0;
  double part = 1;  // the share of the tensor's chunks that is read, or made other than zero
  double sent_bytes = 0;
  double uploaded_bytes = 0;  // to the device cache
  double downloaded_bytes = 0;
  bool is_on_gpu = false;  // a shard that stays there, and so asks nothing of the engine
};

// What one rank's operators ask for in four steps of `micro_steps` forward and backward passes.
std::vector<Request> requests_of(const PlannedJob& job, size_t micro_steps);

// The requests that a device cache of this size passes on to the engine and to the other ranks.
std::vector<Request> cache_misses(const PlannedJob& job, Areas areas, size_t micro_steps,
                                  std::span<const Request> requests);

// The bytes that the engine moves in each pass.
std::vector<PassTraffic> traffic_of(const PlannedJob& job, const Layout& layout,
                                    std::span<const Request> requests);

}  // namespace overspill
