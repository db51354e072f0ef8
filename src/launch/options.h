// What the user asked of `overspill launch`. docs/launch.md describes each flag.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace overspill::launch {

using Words = std::vector<std::string>;
using Environment = std::map<std::string, std::string>;
using Warn = std::function<void(const std::string&)>;

struct Options {
  std::optional<std::string> hostfile;
  std::string include;
  std::string exclude;
  int num_nodes = -1;  // As in DeepSpeed, -1 stands for a number that was not given.
  int num_gpus = -1;
  int node_rank = -1;

  std::string master_addr;
  int master_port = 29500;
  int rdzv_port = 29400;
  int max_restarts = 0;
  int shutdown_seconds = 600;

  bool no_ssh = false;
  bool force_multi = false;
  std::optional<int> ssh_port;
  std::string launcher = "ssh";
  std::string launcher_args;
  std::string venv_script;

  bool module = false;
  bool no_python = false;
  bool no_local_rank = false;
  bool bind_cores = false;
  std::string core_list;
  std::string log_folder;

  Words script;  // with its arguments
};

}  // namespace overspill::launch
