// `overspill launch-host RANKS CORE_LIST TORCHRUN...`, which ssh starts on each host.
//
// ssh passes on no signals, and leaves its command running when the connection ends. So this takes
// signals as bytes on standard input, and stops torchrun when that input ends.
#pragma once

#include "launch/options.h"

namespace overspill::launch {

inline constexpr const char* kHostCommand = "launch-host";

// Returns the exit status.
int run_host(const Words& arguments);

}  // namespace overspill::launch
