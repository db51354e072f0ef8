// Byte counts: arithmetic, and the way that people write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace overspill {

inline constexpr uint64_t kKiB = 1024;
inline constexpr uint64_t kMiB = 1024 * kKiB;
inline constexpr uint64_t kGiB = 1024 * kMiB;

constexpr uint64_t divide_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit; }
constexpr uint64_t round_up(uint64_t value, uint64_t unit) { return divide_up(value, unit) * unit; }
constexpr uint64_t round_down(uint64_t value, uint64_t unit) { return value / unit * unit; }

// Reads "4GiB", "500 MB", "1.5g" or "1e9", in any letter case. KB, MB, GB and TB are powers of
// 1000; KiB and bare K, M, G and T are powers of 1024. Throws ConfigError.
uint64_t parse_size(std::string_view text);

// "1.5 GiB", to about three digits.
std::string format_size(uint64_t size_bytes);

}  // namespace overspill
