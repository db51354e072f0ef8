#include "launch/job.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <ctime>

#include "launch/cores.h"
#include "launch/environment.h"
#include "launch/host.h"
#include "launch/lines.h"
#include "launch/process.h"
#include "launch/rank.h"
#include "launch/ssh.h"
#include "overspill/error.h"

namespace overspill::launch {
namespace {

namespace fs = std::filesystem;

bool binds_cores(const Options& options) {
  return options.bind_cores || !options.core_list.empty();
}

// torchrun's static rendezvous needs one port and keeps the hostfile's order, but cannot restart:
// other hosts do not hear of it, and the new ranks find the old ranks' addresses in its store. The
// c10d rendezvous can, unless some host has finished already. So over ssh, where the launcher
// sees every host, the launcher restarts them.
bool torchrun_restarts(const Job& job) { return job.options.max_restarts > 0 && job.ssh.empty(); }

void check_ports(const Job& job) {
  if (job.placement.hosts.size() == 1) return;
  if (job.options.master_port == 0) {
    throw ConfigError("Several hosts cannot agree on --master_port 0. Name a port.");
  }
  if (torchrun_restarts(job) && job.options.master_port == job.options.rdzv_port) {
    throw ConfigError("--master_port and --rdzv_port are the same. Give each its own port.");
  }
}

std::string log_prefix(const std::string& folder) {
  if (folder.empty() || folder == "None") return "";  // DeepSpeed's word for no folder
  std::error_code error;
  if (fs::exists(folder, error) && !fs::is_directory(folder, error)) {
    throw ConfigError(fmt::format("{} is a file. Give --enable_each_rank_log a folder.", folder));
  }
  return fs::path(folder) / fmt::format("{:%Y%m%d%H%M%S}", fmt::localtime(std::time(nullptr)));
}

Environment job_variables(const Job& job, const Environment& own, const Warn& warn) {
  Environment variables = read_environment_files(own, warn);
  if (const auto here = job.placement.here) {
    const int ranks = static_cast<int>(job.placement.hosts[*here].slots.size());
    variables.emplace("OMP_NUM_THREADS",
                      std::to_string(threads_per_rank(job.options.core_list, ranks)));
    std::erase_if(variables, [&](const auto& variable) { return own.contains(variable.first); });
    return variables;
  }
  Environment forwarded = forwarded_variables(own);
  const std::string path = value_of(own, "PYTHONPATH");
  forwarded["PYTHONPATH"] = job.folder.string() + (path.empty() ? "" : ":" + path);
  variables.merge(forwarded);
  if (job.placement.gpus_hidden) variables["CUDA_VISIBLE_DEVICES"] = "";
  return variables;
}

// Adds torchrun's flags and variables to `command`, and what the ranks must undo to `setup`.
void add_rendezvous(const Job& job, size_t node, Command& command, RankSetup& setup) {
  const Options& options = job.options;
  const std::vector<Host>& hosts = job.placement.hosts;
  const auto add = [&](const char* flag, const auto& value) {
    command.words.push_back(fmt::format("--{}={}", flag, value));
  };
  add("nnodes", hosts.size());
  add("nproc-per-node", hosts[node].slots.size());
  add("max-restarts", torchrun_restarts(job) ? options.max_restarts : 0);
  if (!torchrun_restarts(job) && options.master_port != 0) {
    add("node-rank", node);
    add("master-addr", job.master_addr);
    add("master-port", options.master_port);
    return;
  }
  // Rank 0 then opens a new, empty store after each restart.
  command.variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1";
  if (hosts.size() == 1) {
    command.words.emplace_back("--standalone");
  } else {
    const bool ipv6 = job.master_addr.find(':') != std::string::npos;
    add("rdzv-backend", "c10d");
    add("rdzv-endpoint", fmt::format("{}:{}", ipv6 ? "[" + job.master_addr + "]" : job.master_addr,
                                     options.rdzv_port));
    add("rdzv-id", options.master_port);
    add("rdzv-conf", node == 0 ? "is_host=1" : "is_host=0");
    // This rendezvous sorts the hosts by name, which would move rank 0 off the master.
    setup.first_rank = 0;
    for (size_t before = 0; before < node; ++before) {
      *setup.first_rank += static_cast<int>(hosts[before].slots.size());
    }
    setup.variables["GROUP_RANK"] = std::to_string(node);
  }
  setup.variables["MASTER_ADDR"] = job.master_addr;
  if (options.master_port != 0) {
    setup.variables["MASTER_PORT"] = std::to_string(options.master_port);
  }
}

// torchrun treats each argument of a rank as a Python template.
std::string template_text(std::string_view text) {
  std::string escaped;
  for (const char c : text) escaped.append(c == '$' ? 2 : 1, c);
  return escaped;
}

Command torchrun_command(const Job& job, size_t node, int restarts) {
  const Options& options = job.options;
  const Host& host = job.placement.hosts[node];
  Command command{host.name, {job.programs.torchrun}, job.variables};
  Environment& variables = command.variables;
  variables["LOCAL_SIZE"] = std::to_string(host.slots.size());
  variables["CROSS_RANK"] = std::to_string(node);
  variables["CROSS_SIZE"] = std::to_string(job.placement.hosts.size());
  if (!job.placement.gpus_hidden) {
    variables["CUDA_VISIBLE_DEVICES"] = fmt::format("{}", fmt::join(host.slots, ","));
  }
  // Not the flag, which older torchruns refuse.
  variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = std::to_string(options.shutdown_seconds);

  RankSetup setup;
  setup.command = job.programs.rank;
  setup.log_prefix = job.log_prefix;
  if (binds_cores(options)) setup.cores = options.core_list;
  if (options.max_restarts > 0 && !torchrun_restarts(job)) {
    setup.variables["TORCHELASTIC_RESTART_COUNT"] = std::to_string(restarts);
    setup.variables["TORCHELASTIC_MAX_RESTARTS"] = std::to_string(options.max_restarts);
  }
  add_rendezvous(job, node, command, setup);

  // Without the "--", torchrun would take a script's --r for an abbreviation of its own flags.
  Words& words = command.words;
  words.insert(words.end(), {"--no-python", "--", job.programs.overspill, kRankCommand});
  for (const std::string& word : to_arguments(setup)) words.push_back(template_text(word));
  if (const auto at = job.programs.local_rank_at) {
    words.insert(words.end() - static_cast<ptrdiff_t>(setup.command.size() - *at),
                 "--local_rank=${local_rank}");
  }
  return command;
}

Words on_host(const Job& job, const std::string& host, const std::string& line) {
  Words words = job.ssh;
  words.insert(words.end(), {host, line});
  return words;
}

Command over_ssh(const Job& job, size_t node, const Command& torchrun) {
  std::string line = fmt::format("cd {} && ", shell_word(job.folder.string()));
  if (!job.options.venv_script.empty()) {
    line += fmt::format(". {} </dev/null >&2 && ",
                        shell_word((job.folder / job.options.venv_script).string()));
  }
  const std::string ranks = std::to_string(job.placement.hosts[node].slots.size());
  line +=
      fmt::format("export {}&& exec {} {}", shell_assignments(torchrun.variables),
                  shell_line({job.programs.overspill, kHostCommand, ranks, job.options.core_list}),
                  shell_line(torchrun.words));
  return {torchrun.host, on_host(job, torchrun.host, line), {}, true};
}

}  // namespace

Job plan_job(const Options& options, const Environment& own, const Warn& warn) {
  Job job;
  job.options = options;
  job.placement = place(options, own, [&] { return count_gpus(warn); });
  const auto& [hosts, here, gpus_hidden] = job.placement;
  if (!here) job.ssh = ssh_command(options, own);
  if (here && !options.venv_script.empty()) {
    warn("--venv_script is only for hosts that are reached by ssh. Here, source it beforehand.");
  }
  check_ports(job);
  if (binds_cores(options)) {  // Fails now, and not in each rank.
    for (size_t node = 0; node < hosts.size(); ++node) {
      if (here ? node != *here : options.core_list.empty()) continue;
      cores_of_rank(cores_to_share(options.core_list), 0,
                    static_cast<int>(hosts[node].slots.size()));
    }
  }
  job.programs = find_programs(options, here.has_value());
  job.folder = fs::current_path();
  job.variables = job_variables(job, own, warn);
  job.log_prefix = log_prefix(options.log_folder);
  job.master_addr = options.master_addr;
  if (job.master_addr.empty()) {
    job.master_addr = hosts.size() == 1 ? "127.0.0.1" : machine_name(hosts[0].name);
  }
  return job;
}

void resolve_master(Job& job) {
  const std::vector<Host>& hosts = job.placement.hosts;
  if (!job.options.master_addr.empty() || job.ssh.empty() || hosts.size() == 1) return;
  const std::string output = output_of(on_host(job, hosts[0].name, "hostname -I")).value_or("");
  const std::vector<std::string_view> lines = split(output, "\n");
  if (lines.empty()) {
    throw Error(fmt::format(
        "Cannot get the address of {0} with `hostname -I`. Check that ssh reaches {0} without a "
        "password, or give --master_addr.",
        hosts[0].name));
  }
  job.master_addr = split(lines.back(), " ").front();  // A login script may print before it.
}

std::vector<Command> commands_of(const Job& job, int restarts) {
  if (job.placement.here) return {torchrun_command(job, *job.placement.here, restarts)};
  std::vector<Command> commands(job.placement.hosts.size());
  for (size_t node = 0; node < commands.size(); ++node) {
    commands[node] = over_ssh(job, node, torchrun_command(job, node, restarts));
  }
  return commands;
}

}  // namespace overspill::launch
