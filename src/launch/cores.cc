#include "launch/cores.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <string>

#include "base/cpus.h"
#include "config/text.h"
#include "launch/lines.h"
#include "overspill/error.h"

namespace overspill::launch {

std::vector<int> parse_core_list(std::string_view list) {
  std::vector<int> cores;
  for (const std::string_view range : split(list, ",")) {
    const size_t dash = range.find('-');
    const std::optional<int> first = whole_number(trimmed(range.substr(0, dash)));
    const std::optional<int> last =
        dash == std::string_view::npos ? first : whole_number(trimmed(range.substr(dash + 1)));
    if (!first || !last || *first > *last || *last >= kMostCpus ||
        (!cores.empty() && *first <= cores.back())) {
      throw ConfigError(fmt::format(
          R"(--bind_core_list cannot have "{}". List cores below {} in rising order, as in 1,3-5.)",
          excerpt(range), kMostCpus));
    }
    for (int core = *first; core <= *last; ++core) cores.push_back(core);
  }
  return cores;
}

std::vector<int> cores_to_share(std::string_view list) {
  if (!list.empty()) return parse_core_list(list);
  std::vector<int> cores;
  std::set<std::string> seen;
  for (const int cpu : allowed_cpus()) {
    std::string siblings;
    std::ifstream(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >>
        siblings;
    if (siblings.empty() || seen.insert(siblings).second) cores.push_back(cpu);
  }
  return cores;
}

int threads_per_rank(std::string_view list, int ranks, std::optional<size_t> quota) {
  const size_t cores = std::min(cores_to_share(list).size(), quota.value_or(kMostCpus));
  return std::max(1, static_cast<int>(cores) / ranks);
}

std::vector<int> cores_of_rank(const std::vector<int>& cores, int rank, int ranks) {
  const int share = static_cast<int>(cores.size()) / ranks;
  if (share == 0) {
    throw ConfigError(fmt::format(
        "Cannot bind {} ranks to {} cores. Start fewer ranks, or leave out --bind_cores_to_rank "
        "and --bind_core_list.",
        ranks, cores.size()));
  }
  return {cores.begin() + (rank * share), cores.begin() + ((rank + 1) * share)};
}

void bind_to_cores(const std::vector<int>& cores) {
  if (allow_cpus(cores) && allowed_cpus() == cores) return;
  throw ConfigError(fmt::format(
      "Cannot bind a rank to cores {}. Give --bind_core_list only cores that this job may use.",
      fmt::join(cores, ",")));
}

}  // namespace overspill::launch
