// `overspill launch-rank`, which torchrun starts for each rank. It does what DeepSpeed's launcher
// does for a rank and torchrun does not, and then becomes the user's program.
#pragma once

#include <optional>
#include <string>

#include "launch/options.h"

namespace overspill::launch {

inline constexpr const char* kRankCommand = "launch-rank";

struct RankSetup {
  std::optional<int> first_rank;     // of this host, in place of torchrun's numbering
  Environment variables;             // in place of torchrun's
  std::optional<std::string> cores;  // to share out, as `cores_to_share` takes them
  std::string log_prefix;
  Words command;
};

// The arguments that follow kRankCommand.
Words to_arguments(const RankSetup& setup);

[[noreturn]] void run_rank(const Words& arguments);

}  // namespace overspill::launch
