// Runs the hosts' commands, and sees that they all end together.
#pragma once

#include <unistd.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "launch/job.h"
#include "launch/process.h"

namespace overspill::launch {

struct Supervision {
  Streams streams{STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO};
  // From a signal until the ranks are killed. Without it, that is left to torchrun.
  std::optional<std::chrono::seconds> grace;
  // A descriptor on which each byte is the number of a signal, and whose end means SIGTERM.
  int orders = -1;
};

struct Failure {
  std::string host;
  int status = 0;
};

struct Outcome {
  int signal = 0;                 // that stopped the job
  bool killed = false;            // Some ranks were not left to end by themselves.
  std::vector<Failure> failures;  // of hosts that nobody had told to stop, the earliest first
};

// The ranks get the first SIGINT, SIGTERM, SIGHUP or SIGQUIT and no other; a later Ctrl-C kills
// them. If one command fails, the others get SIGTERM. Returns when all have ended. Those signals
// and SIGPIPE stay blocked, so that none is lost before a restart or cuts the last report short.
Outcome supervise(const std::vector<Command>& commands, const Supervision& supervision);

}  // namespace overspill::launch
