#include "launch/placement.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "config/text.h"
#include "launch/environment.h"
#include "launch/lines.h"
#include "launch/process.h"
#include "overspill/error.h"

namespace overspill::launch {
namespace {

constexpr const char* kDefaultHostfile = "/job/hostfile";

void check_flags(const Options& options) {
  const auto refuse = [](bool wrong, const char* message) {
    if (wrong) throw ConfigError(message);
  };
  refuse(!options.include.empty() && !options.exclude.empty(),
         "--include and --exclude cannot be combined. Give one of them.");
  refuse(!(options.include + options.exclude).empty() &&
             (options.num_nodes > 0 || options.num_gpus > 0),
         "--num_nodes and --num_gpus cannot be combined with --include or --exclude. Name the "
         "slots instead, as in --include worker-0:0,1.");
  refuse(options.num_nodes == 0 || options.num_gpus == 0,
         "--num_nodes and --num_gpus must be at least 1. For a rank with no GPU, set "
         "CUDA_VISIBLE_DEVICES to nothing.");
  refuse(options.no_ssh && options.force_multi,
         "--force_multi asks for ssh, and --no_ssh forbids it. Give one of them.");
  refuse(!options.no_ssh && options.node_rank > 0,
         "--node_rank is for a launcher on each host. Add --no_ssh, or leave it out.");
}

std::vector<Host> read_hostfile(const Options& options) {
  const std::string file = options.hostfile.value_or(kDefaultHostfile);
  std::error_code error;
  if (file.empty() || file == "/dev/null") return {};
  if (!options.hostfile && !std::filesystem::exists(file, error)) return {};
  const std::string bytes =
      read_small_file(file, kMaxFileBytes, "Cannot read",
                      "Give --hostfile a list of hosts, or \"\" to use this machine alone.");
  return parse_hostfile(bytes, file);
}

// As CUDA reads the list, which ends at a negative number.
std::optional<Words> visible_devices(const Environment& own) {
  if (!own.contains("CUDA_VISIBLE_DEVICES")) return std::nullopt;
  Words devices;
  for (const std::string_view device : split(own.at("CUDA_VISIBLE_DEVICES"), ",")) {
    if (device.starts_with('-') || device == "NoDevFiles") break;  // Slurm's word for none
    devices.emplace_back(device);
  }
  return devices;
}

// Turns slots into the devices at those places in the list.
void map_slots(Host& host, const Words& devices) {
  for (std::string& slot : host.slots) {
    const size_t index = whole_number(slot).value();
    if (index >= devices.size()) {
      throw ConfigError(fmt::format(
          "{} needs {} GPUs, but {} can be seen. Ask for fewer or change CUDA_VISIBLE_DEVICES; if "
          "that is empty, ranks run on the CPU.",
          host.name, whole_number(host.slots.back()).value() + 1, devices.size()));
    }
    slot = devices[index];
  }
}

// `devices` is empty for ranks on the CPU, of which there can be any number.
Host local_host(const Options& options, const Words& devices) {
  Host host{"localhost", devices};
  if (options.num_gpus > 0) {
    host.slots = first_slots(options.num_gpus);
    if (!devices.empty()) map_slots(host, devices);
  } else if (devices.empty()) {
    // --include may name any slots, but the whole host is one rank.
    const std::vector<std::string_view> items = split(options.include, "@");
    const auto is_whole = [](std::string_view item) {
      return item.find(':') == std::string_view::npos;
    };
    host.slots = first_slots(items.empty() || std::ranges::any_of(items, is_whole) ? 1 : kMaxSlots);
  }
  return host;
}

bool is_this_machine(const Host& host) {
  std::array<char, 256> buffer{};
  gethostname(buffer.data(), buffer.size() - 1);
  const std::string own = lower_case(buffer.data());
  const std::string name = lower_case(host.name);
  return has_word("localhost 127.0.0.1 ::1", name) || name == own || own.starts_with(name + ".") ||
         name.starts_with(own + ".");
}

std::optional<size_t> host_to_start(const Options& options, const std::vector<Host>& hosts) {
  if (!options.no_ssh) {
    if (hosts.size() == 1 && !options.force_multi && is_this_machine(hosts[0])) return 0;
    return std::nullopt;
  }
  if (hosts.size() == 1 && options.node_rank < 0) return 0;
  if (options.node_rank < 0 || static_cast<size_t>(options.node_rank) >= hosts.size()) {
    throw ConfigError(fmt::format(
        "--no_ssh needs this host's place in the hostfile. Give --node_rank, from 0 to {}.",
        hosts.size() - 1));
  }
  return options.node_rank;
}

}  // namespace

int count_gpus(const Warn& warn) {
  if (!find_program("nvidia-smi")) return 0;
  const std::optional<std::string> list = output_of({"nvidia-smi", "-L"});
  if (!list) {
    warn("`nvidia-smi -L` failed, so no GPU is counted. Run it to see why, or give --num_gpus.");
    return 0;
  }
  return static_cast<int>(std::ranges::count_if(
      split(*list, "\n"), [](std::string_view line) { return line.starts_with("GPU "); }));
}

Placement place(const Options& options, const Environment& own, const std::function<int()>& gpus) {
  check_flags(options);
  const std::optional<Words> visible = visible_devices(own);
  std::vector<Host> hosts = read_hostfile(options);
  const bool listed = !hosts.empty();
  if (!listed) {
    hosts.push_back(local_host(options, visible ? *visible : first_slots(gpus())));
  } else if (options.num_gpus > 0) {
    for (Host& host : hosts) host.slots = first_slots(options.num_gpus);
  }
  if (!options.include.empty()) hosts = filter_hosts(hosts, Filter::kInclude, options.include);
  if (!options.exclude.empty()) hosts = filter_hosts(hosts, Filter::kExclude, options.exclude);
  if (options.num_nodes > static_cast<int>(hosts.size())) {
    throw ConfigError(fmt::format(
        "--num_nodes is {}, but {}. List that many hosts in --hostfile.", options.num_nodes,
        listed ? fmt::format("the hostfile has {}", hosts.size()) : "there is no hostfile"));
  }
  if (options.num_nodes > 0) hosts.resize(options.num_nodes);

  const std::optional<size_t> here = host_to_start(options, hosts);
  const bool hidden = visible && visible->empty();
  if (listed && here && visible && !hidden) map_slots(hosts[*here], *visible);
  return {std::move(hosts), here, hidden};
}

}  // namespace overspill::launch
