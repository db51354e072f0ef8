// A job, and the command that each of its hosts runs.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "launch/options.h"
#include "launch/placement.h"
#include "launch/script.h"

namespace overspill::launch {

struct Job {
  Options options;
  Placement placement;
  Programs programs;
  Words ssh;  // empty if the job's one command runs here
  Environment variables;
  std::filesystem::path folder;
  std::string master_addr;
  std::string log_prefix;
};

struct Command {
  std::string host;
  Words words;
  Environment variables;  // added to the launcher's own
  bool over_ssh = false;  // then it runs `launch-host`, which takes orders on standard input
};

// Starts nothing on another host. Throws ConfigError for bad flags and files.
Job plan_job(const Options& options, const Environment& own, const Warn& warn);

// A name in the hostfile may be known only to ssh, so this asks the first host for its address.
void resolve_master(Job& job);

// One for each host that this launcher starts. `restarts` counts the launcher's own.
std::vector<Command> commands_of(const Job& job, int restarts);

}  // namespace overspill::launch
