// DeepSpeed's hostfile, and its --include and --exclude. Bad input throws ConfigError.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "launch/options.h"

namespace overspill::launch {

inline constexpr size_t kMaxHosts = 4096;
inline constexpr int kMaxSlots = 256;

struct Host {
  std::string name;  // as ssh takes it, perhaps with "user@"
  Words slots;       // one for each rank, as CUDA_VISIBLE_DEVICES names them

  bool operator==(const Host&) const = default;
};

// "0", "1" and so on.
Words first_slots(int count);

// The name without its user, in lower case: the form in which hosts are compared.
std::string machine_name(std::string_view host);

// At least one host, in the file's order. Those with no slots are left out.
std::vector<Host> parse_hostfile(std::string_view bytes, const std::string& file);

enum class Filter { kInclude, kExclude };

// `list` is HOST[:SLOT,...][@HOST...]. Keeps the order of hosts and slots, and at least one slot.
std::vector<Host> filter_hosts(const std::vector<Host>& hosts, Filter filter,
                               std::string_view list);

}  // namespace overspill::launch
