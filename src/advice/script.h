// The requests that a planned job makes of a rank's engine, in order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "overspill/plan.h"

namespace overspill {

struct Request {
  enum class Kind : uint8_t { kWeight, kGradient, kCarry, kEndOfPass, kEndOfStep };

  Kind kind;
  size_t weight = 0;
  double part = 1;  // of the tensor's chunks, that it reads or makes other than zero
  double sent_bytes = 0;
};

// Of four steps, each of `micro_steps` forward and backward passes. What a stage of
// `stage_bytes` can serve never reaches the engine.
std::vector<Request> script_of(const PlannedJob& job, size_t micro_steps, uint64_t stage_bytes);

}  // namespace overspill
