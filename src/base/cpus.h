// The CPUs that this process may run on, and how much of their time it may take.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

namespace overspill {

// Eight times the most that Linux can be built for. A `cpu_set_t` holds only 1,024.
inline constexpr int kMostCpus = 1 << 16;

// The calling thread's affinity, in rising order. Empty if the system will not tell.
std::vector<int> allowed_cpus();

// Sets the calling thread's affinity. The kernel drops the CPUs that it cannot give, and this
// returns false only if none is left.
bool allow_cpus(std::span<const int> cpus);

// The lowest CPU quota of the enclosing cgroups, rounded up to whole CPUs. `root` stands for "/".
std::optional<size_t> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace overspill
