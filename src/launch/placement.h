// Which hosts and slots a job runs on.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "launch/hosts.h"
#include "launch/options.h"

namespace overspill::launch {

struct Placement {
  std::vector<Host> hosts;     // in the order of their ranks
  std::optional<size_t> here;  // The one host to start, on this machine; if none, all over ssh.
  bool gpus_hidden = false;    // by the user's CUDA_VISIBLE_DEVICES, which then stays as it is
};

// As the driver's nvidia-smi lists them, which is quicker than importing PyTorch.
int count_gpus(const Warn& warn);

// Reads the hostfile, and calls `gpus` only if there is none. Throws ConfigError.
Placement place(const Options& options, const Environment& own, const std::function<int()>& gpus);

}  // namespace overspill::launch
