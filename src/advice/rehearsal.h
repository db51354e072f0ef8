// The engine's pager and read-ahead, with no data, no threads and no time.
#pragma once

#include <span>
#include <vector>

#include "advice/script.h"
#include "overspill/plan.h"
#include "store/budget.h"

namespace overspill {

// The traffic of each pass in the script.
std::vector<PassTraffic> rehearse(const PlannedJob& job, std::span<const Request> script);

}  // namespace overspill
