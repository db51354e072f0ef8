#include "cli/launch.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <set>

#include "base/spelling.h"
#include "cli/flags.h"
#include "config/text.h"
#include "launch/environment.h"
#include "launch/host.h"
#include "launch/job.h"
#include "launch/rank.h"
#include "launch/ssh.h"
#include "launch/supervisor.h"
#include "overspill/error.h"

namespace overspill::cli {
namespace {

using launch::Words;

constexpr const char* kSummary = "Start a script on several GPUs or hosts, with DeepSpeed's flags";
constexpr int kSshFailed = 255;

struct Refusal {
  const char* flags;
  const char* cure;
};

constexpr std::array kRefusals{
    Refusal{"autotuning", "Leave it out: Overspill sizes its buffers from its `memory` setting."},
    Refusal{"save_pid", "Signal the launcher itself, whose id is $! in a shell: it stops the job."},
    Refusal{"elastic_training min_elastic_nodes max_elastic_nodes",
            "Use --max_restarts, which restarts a job on the same hosts."},
};

struct Flags {
  launch::Options options;
  std::string log_level = "info";
  bool quiet = false;
  bool dry_run = false;
  bool json = false;

  // `levels` are those that show the line. It goes on if the terminal is gone.
  void log(std::string_view levels, const std::string& text) const {
    if (!quiet && has_word(levels, log_level)) {
      std::fputs(fmt::format("overspill launch: {}\n", text).c_str(), stderr);
    }
  }
};

void add_flags(CLI::App& app, Flags& flags) {
  launch::Options& options = flags.options;
  const char* group = "Where";
  const auto value = [&](const char* names, auto& target, const char* type, const char* help) {
    return app.add_option(names, target, help)->type_name(type)->group(group)->take_last();
  };
  const auto number = [&](const char* names, auto& target, int least, int most, const char* help) {
    value(names, target, "N", help)->check(CLI::Range(least, most).description(""));
  };
  const auto flag = [&](const char* names, bool& target, const char* help) {
    return app.add_flag(names, target, help)->group(group);
  };
  value("-H,--hostfile", options.hostfile, "FILE", "Lines of HOST slots=N (default /job/hostfile)");
  value("-i,--include", options.include, "LIST", "Only these, as in worker-0@worker-1:0,2");
  value("-e,--exclude", options.exclude, "LIST", "All but these");
  number("--num_nodes", options.num_nodes, -1, launch::kMaxHosts, "The first N hosts");
  number("--num_gpus,--num_accelerators", options.num_gpus, -1, launch::kMaxSlots,
         "Ranks on each host (default: its slots, its GPUs, or 1)");

  group = "Connecting";
  value("--master_addr", options.master_addr, "ADDRESS", "Of the first host (default: ask it)");
  number("--master_port", options.master_port, 0, 65535, "Default 29500; 0 picks a free one");
  number("--ssh_port", options.ssh_port, 1, 65535, "The hosts' port for ssh");
  value("--launcher", options.launcher, "NAME", "ssh or pdsh, which both use ssh");
  value("--launcher_args", options.launcher_args, "TEXT", "Options for ssh");
  value("--venv_script", options.venv_script, "FILE", "Sourced on each host after ssh");
  flag("--force_multi", options.force_multi, "Use ssh even for this machine alone");
  flag("--no_ssh", options.no_ssh, "Start only this host's ranks; run it on each host");
  number("--node_rank", options.node_rank, -1, launch::kMaxHosts, "This host, for --no_ssh");
  number("--rdzv_port", options.rdzv_port, 1, 65535, "For restarts under --no_ssh (default 29400)");
  app.add_flag("--no_ssh_check")->description("Not needed: there is no such check")->group(group);

  group = "Each rank";
  flag("--module", options.module, "SCRIPT is a module, as for python -m");
  flag("--no_python", options.no_python, "SCRIPT is a program")->excludes("--module");
  flag("--no_local_rank", options.no_local_rank, "Do not pass --local_rank=N");
  flag("--bind_cores_to_rank", options.bind_cores, "Give each rank its own cores");
  value("--bind_core_list", options.core_list, "LIST", "The cores to give, as in 1,3-5");
  value("--enable_each_rank_log", options.log_folder, "DIR", "A file for each rank's output");

  group = "The job";
  number("--max_restarts", options.max_restarts, 0, 1'000'000, "Start again after a failure");
  number("--shutdown_timeout", options.shutdown_seconds, 0, 1'000'000,
         "Seconds that ranks get to save after a signal (default 600)");
  value("--log_level", flags.log_level, "LEVEL", "Of the launcher's own messages")
      ->transform(
          CLI::IsMember({"debug", "info", "warning", "error", "critical"}, CLI::ignore_case));
  flag("-q,--quiet", flags.quiet, "As --log_level error");
  flag("--dry-run", flags.dry_run, "Print each host's command, and start nothing");
  flag("--json", flags.json, "Print one JSON object; the ranks' output goes to standard error");
}

// Takes "-" for "_", and abbreviations as DeepSpeed does: many commands say --num_gpu.
const CLI::Option& long_flag(const CLI::App& app, std::string_view typed) {
  const std::string name = folded(typed.substr(2));
  for (const auto& [flags, cure] : kRefusals) {
    if (has_word(flags, name))
      throw ConfigError(fmt::format("--{} is not supported. {}", name, cure));
  }
  Words known;
  std::set<const CLI::Option*> matches;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& full : option->get_lnames()) {
      if (folded(full) == name) return *option;
      if (folded(full).starts_with(name)) matches.insert(option);
      known.push_back(full);
    }
  }
  if (matches.size() == 1) return **matches.begin();
  throw ConfigError(fmt::format(
      "{} is not a flag of the launcher. The nearest is --{}; a script's flags go after its name.",
      excerpt(typed), nearest_to(name, known)));
}

// Returns the launcher's flags under their full names, and leaves the script and its arguments.
Words take_flags(const CLI::App& app, Words& arguments) {
  Words flags;
  auto next = arguments.begin();
  while (next != arguments.end() && next->size() > 1 && next->starts_with('-')) {
    const std::string word = *next++;
    if (word == "--") break;
    const bool is_long = word.starts_with("--");
    const std::string name = word.substr(0, is_long ? word.find('=') : 2);
    const CLI::Option* option = is_long ? &long_flag(app, name) : app.get_option_no_throw(name);
    if (option == nullptr) {
      throw ConfigError(fmt::format("{} is not a flag of the launcher. --help lists them.", name));
    }
    const bool attached = word.size() > name.size();
    const bool has_value = option->get_items_expected_max() > 0;
    if (has_value ? !attached && next == arguments.end() : attached) {
      throw ConfigError(fmt::format("{} takes {} value. See `overspill launch --help`.", name,
                                    has_value ? "a" : "no"));
    }
    flags.push_back(option->get_name());
    if (!has_value) continue;
    flags.push_back(attached ? word.substr(name.size() + (word[name.size()] == '=' ? 1 : 0))
                             : *next++);
  }
  arguments.erase(arguments.begin(), next);
  return flags;
}

// Returns false if it printed the help.
bool parse(Words arguments, Flags& flags) {
  CLI::App app(kSummary, "overspill launch");
  app.footer(
      "After the flags: SCRIPT [ARGUMENT]..., or finetune MODEL [ARGUMENT]...\n"
      "Flags after SCRIPT are the script's.");
  add_flags(app, flags);
  // Until the script's place is known, any --json may be the launcher's.
  flags.json = std::ranges::count(arguments, "--json") > 0;
  Words own = take_flags(app, arguments);
  flags.json = std::ranges::count(own, "--json") > 0;
  std::ranges::reverse(own);  // as CLI11 takes them
  try {
    app.parse(own);
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", app.help());
    return false;
  } catch (const CLI::ParseError& error) {
    throw ConfigError(fmt::format("{}. See `overspill launch --help`.", error.what()));
  }
  if (arguments.empty() || arguments[0].empty()) {
    throw ConfigError("There is nothing to launch. Name a script after the flags.");
  }
  flags.options.script = std::move(arguments);
  return true;
}

std::string command_line(const launch::Command& command) {
  return launch::shell_assignments(command.variables) + launch::shell_line(command.words);
}

size_t world_size(const launch::Job& job) {
  size_t ranks = 0;
  for (const launch::Host& host : job.placement.hosts) ranks += host.slots.size();
  return ranks;
}

void describe(const launch::Job& job, Json& report) {
  report["world_size"] = world_size(job);
  report["master_addr"] = job.master_addr;
  report["master_port"] = job.options.master_port;
  for (const launch::Host& host : job.placement.hosts) {
    report["hosts"].push_back({{"name", host.name}, {"slots", host.slots}});
  }
}

std::string describe(const std::vector<launch::Failure>& failures) {
  Words parts;
  for (const auto& [host, status] : failures) {
    parts.push_back(
        status == kSshFailed
            ? fmt::format("ssh to {} failed. Check that it is up, and needs no password.", host)
            : fmt::format("The job failed on {}, with status {}.", host, status));
  }
  return fmt::format("{}", fmt::join(parts, " "));
}

int run_job(const launch::Job& job, const Flags& flags, Json& report) {
  launch::Supervision supervision;
  supervision.grace = std::chrono::seconds(job.options.shutdown_seconds);
  if (flags.json) supervision.streams[1] = STDERR_FILENO;
  const int most_restarts = job.ssh.empty() ? 0 : job.options.max_restarts;  // or else torchrun's
  for (int restarts = 0;; ++restarts) {
    const std::vector<launch::Command> commands = launch::commands_of(job, restarts);
    for (const launch::Command& command : commands) flags.log("debug", command_line(command));
    const launch::Outcome outcome = launch::supervise(commands, supervision);
    if (outcome.signal != 0) {
      const std::string text =
          fmt::format("Stopped by SIG{}.{}", sigabbrev_np(outcome.signal),
                      outcome.killed ? " Ranks that were still running were killed." : "");
      report["error"] = text;
      flags.log("debug info warning", text);
      return 128 + outcome.signal;
    }
    if (outcome.failures.empty()) return 0;
    const std::string cause = describe(outcome.failures);
    if (restarts == most_restarts) {
      for (const auto& failure : outcome.failures) report["failed_hosts"].push_back(failure.host);
      const bool logged = !job.log_prefix.empty();
      throw Error(fmt::format("{} The cause is above{}.", cause,
                              logged ? fmt::format(", or in {}_rank*.log", job.log_prefix) : ""));
    }
    flags.log("debug info warning",
              fmt::format("{} Restart {} of {}.", cause, restarts + 1, most_restarts));
  }
}

int plan_and_run(const Flags& flags, Json& report) {
  launch::Job job = launch::plan_job(
      flags.options, launch::current_environment(),
      [&](const std::string& text) { flags.log("debug info warning", "warning: " + text); });
  if (!flags.dry_run) launch::resolve_master(job);
  describe(job, report);
  if (flags.dry_run) {
    for (const launch::Command& command : launch::commands_of(job, 0)) {
      report["commands"].push_back({{"host", command.host}, {"command", command_line(command)}});
      if (!flags.json) fmt::print("# {}\n{}\n", command.host, command_line(command));
    }
    return 0;
  }
  Words shares;
  for (const launch::Host& host : job.placement.hosts) {
    shares.push_back(fmt::format("{} on {}", host.slots.size(), host.name));
  }
  flags.log("debug info", fmt::format("Ranks: {}.", fmt::join(shares, ", ")));
  return run_job(job, flags, report);
}

// Under --json, a failure gets its object too.
int launch_command(const Words& arguments) {
  Flags flags;
  Json report{{"ok", false}};
  const auto print = [&] {
    if (flags.json) emit_json(report);
  };
  try {
    if (!parse(arguments, flags)) return 0;
    const int status = plan_and_run(flags, report);
    report["ok"] = status == 0;
    print();
    return status;
  } catch (const std::exception& error) {
    report["error"] = error.what();
    print();
    throw;
  }
}

}  // namespace

void add_launch(CLI::App& app) {
  app.add_subcommand("launch", kSummary)->callback([] {
    throw ConfigError("The subcommand must be the first argument.");
  });
}

std::optional<int> run_launch(std::span<char*> argv) {
  if (argv.size() < 2) return std::nullopt;
  const std::string_view name = argv[1];
  const Words arguments(argv.begin() + 2, argv.end());
  if (name == "launch") return launch_command(arguments);
  if (name == launch::kHostCommand) return launch::run_host(arguments);
  if (name == launch::kRankCommand) launch::run_rank(arguments);
  return std::nullopt;
}

}  // namespace overspill::cli
