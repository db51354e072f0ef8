// The program that each rank runs, and the torchrun that starts it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

#include "launch/options.h"

namespace overspill::launch {

// By absolute paths, which are taken to be the same on every host.
struct Programs {
  std::filesystem::path overspill;
  std::filesystem::path torchrun;
  Words rank;                           // with its arguments
  std::optional<size_t> local_rank_at;  // where in `rank` the --local_rank goes
};

// A script that runs `here` must exist here; otherwise it need only be on the other hosts.
Programs find_programs(const Options& options, bool here);

}  // namespace overspill::launch
