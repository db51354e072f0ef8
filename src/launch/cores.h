// How the ranks of a host share its cores.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "base/cpus.h"

namespace overspill::launch {

// "1,3-5" is 1, 3, 4 and 5. Throws ConfigError.
std::vector<int> parse_core_list(std::string_view list);

// Those of `list`; or if it is empty, one thread of each core that this process may use.
std::vector<int> cores_to_share(std::string_view list);

// For OMP_NUM_THREADS. At least 1. Threads beyond a CPU quota would only be throttled.
int threads_per_rank(std::string_view list, int ranks, std::optional<size_t> quota = cpu_quota());

// Equal runs of `cores`, since the slowest rank sets the pace. Throws ConfigError if too few.
std::vector<int> cores_of_rank(const std::vector<int>& cores, int rank, int ranks);

// Binds this process, or throws ConfigError.
void bind_to_cores(const std::vector<int>& cores);

}  // namespace overspill::launch
