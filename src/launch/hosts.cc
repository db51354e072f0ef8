#include "launch/hosts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include "base/spelling.h"
#include "config/text.h"
#include "launch/lines.h"
#include "overspill/error.h"

namespace overspill::launch {
namespace {

constexpr size_t kLongestName = 255;

bool is_host_name(std::string_view name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("._-@:%").find(c) != std::string_view::npos;
  };
  return name.size() <= kLongestName && !name.ends_with('@') && std::ranges::all_of(name, allowed);
}

Host parse_host(std::string_view text) {
  std::string line(text.substr(0, text.find('#')));
  for (size_t at = 0; (at = line.find("\xC2\xA0", at)) != std::string::npos;) {
    line.replace(at, 2, " ");  // a no-break space, from a web page
  }
  const std::vector<std::string_view> words = split(line, " \t=");
  if (words.empty() && line.find('=') == std::string::npos) return {};
  // Open MPI reads the same files, and has a limit that means nothing here.
  const bool has_limit =
      words.size() == 5 && folded(words[3]) == "max_slots" && whole_number(words[4]);
  if ((words.size() != 3 && !has_limit) || folded(words[1]) != "slots") {
    throw ConfigError(fmt::format(
        R"(cannot read "{}". Give each host a line such as "worker-0 slots=4".)", excerpt(text)));
  }
  if (!is_host_name(words[0])) {
    throw ConfigError(fmt::format(
        R"("{}" is not a host name. Use ASCII letters, digits and . _ - @ : % only, up to {}.)",
        excerpt(words[0]), kLongestName));
  }
  const std::optional<int> count = whole_number(words[2]);
  if (!count || *count > kMaxSlots) {
    throw ConfigError(fmt::format(R"("{}" is no number of slots. Give a whole number up to {}.)",
                                  excerpt(words[2]), kMaxSlots));
  }
  return {std::string(words[0]), first_slots(*count)};
}

const Host& find_host(const std::vector<Host>& hosts, std::string_view name,
                      std::string_view flag) {
  const std::string wanted = lower_case(name.substr(0, kLongestName + 1));
  const Host& nearest =
      nearest_to(wanted, hosts, [](const Host& host) { return machine_name(host.name); });
  if (machine_name(nearest.name) == wanted) return nearest;
  throw ConfigError(fmt::format(
      R"({} names "{}", which is not a listed host. The nearest is "{}"; others need a hostfile.)",
      flag, excerpt(name), machine_name(nearest.name)));
}

Words named_slots(const Host& host, std::string_view list, std::string_view flag) {
  Words slots;
  for (const std::string_view word : split(list, ",")) {
    const std::optional<int> number = whole_number(word);
    slots.push_back(number ? std::to_string(*number) : std::string(word));
    if (std::ranges::count(host.slots, slots.back()) == 0) {
      throw ConfigError(fmt::format(R"({} names slot "{}" of {}. Choose from {}.)", flag,
                                    excerpt(word), host.name,
                                    excerpt(fmt::format("{}", fmt::join(host.slots, ",")))));
    }
  }
  if (slots.empty()) {
    throw ConfigError(fmt::format(R"({0} has no slot after "{1}:". Write {1} or {1}:{2}.)", flag,
                                  host.name, host.slots.front()));
  }
  return slots;
}

}  // namespace

Words first_slots(int count) {
  Words slots(count);
  for (int slot = 0; slot < count; ++slot) slots[slot] = std::to_string(slot);
  return slots;
}

std::string machine_name(std::string_view host) {
  return lower_case(host.substr(host.rfind('@') + 1));
}

std::vector<Host> parse_hostfile(std::string_view bytes, const std::string& file) {
  std::vector<Host> hosts;
  std::set<std::string> seen;
  for_each_line(bytes, file, [&](std::string_view line) {
    Host host = parse_host(line);
    if (host.slots.empty()) return;
    if (!seen.insert(machine_name(host.name)).second) {
      throw ConfigError(fmt::format("{} is listed twice. Give it one line.", host.name));
    }
    if (hosts.size() == kMaxHosts) {
      throw ConfigError(fmt::format("the limit is {} hosts. List fewer.", kMaxHosts));
    }
    hosts.push_back(std::move(host));
  });
  if (hosts.empty()) {
    throw ConfigError(fmt::format(R"({} has no host with a slot. Add a line such as "{}".)",
                                  valid_utf8(file), "worker-0 slots=4"));
  }
  return hosts;
}

std::vector<Host> filter_hosts(const std::vector<Host>& hosts, Filter filter,
                               std::string_view list) {
  const bool include = filter == Filter::kInclude;
  const std::string_view flag = include ? "--include" : "--exclude";
  std::map<std::string, std::set<std::string>> named;
  for (const std::string_view item : split(list, "@")) {
    // The last colon, since an IPv6 address has others.
    const size_t colon = item.rfind(':');
    const Host& host = find_host(hosts, trimmed(item.substr(0, colon)), flag);
    const Words slots = colon == std::string_view::npos
                            ? host.slots
                            : named_slots(host, item.substr(colon + 1), flag);
    named[host.name].insert(slots.begin(), slots.end());
  }
  std::vector<Host> kept;
  for (Host host : hosts) {
    const std::set<std::string>& slots = named[host.name];
    std::erase_if(host.slots, [&](const auto& slot) { return slots.contains(slot) != include; });
    if (!host.slots.empty()) kept.push_back(std::move(host));
  }
  if (kept.empty()) {
    throw ConfigError(fmt::format(R"({} "{}" leaves no slot to run on. Keep at least one.)", flag,
                                  excerpt(list)));
  }
  return kept;
}

}  // namespace overspill::launch
