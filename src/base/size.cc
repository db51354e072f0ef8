#include "overspill/size.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/text.h"
#include "overspill/error.h"

namespace overspill {
namespace {

constexpr double kLargestSize = 0x1p62;
constexpr size_t kLongestQuote = 40;

std::optional<double> unit_bytes(std::string_view text) {
  const std::string unit = lower_case(text);
  if (unit.empty() || unit == "b" || unit == "bytes") return 1;
  const size_t index = std::string_view("kmgt").find(unit.front());
  if (index == std::string_view::npos) return std::nullopt;
  const std::string suffix = unit.substr(1);
  if (suffix == "b") return std::pow(1000, index + 1);
  if (suffix.empty() || suffix == "i" || suffix == "ib") return std::pow(1024, index + 1);
  return std::nullopt;
}

}  // namespace

uint64_t parse_size(std::string_view text) {
  text = trimmed(text);
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::optional<double> unit = unit_bytes(trimmed(text.substr(end - text.data())));
  if (error == std::errc{} && unit && number >= 0 && number * *unit <= kLargestSize) {
    return static_cast<uint64_t>(std::llround(number * *unit));
  }
  throw ConfigError(fmt::format(
      R"("{}" is not a size. Write a number of bytes, or a number and a unit such as "512MiB" )"
      R"(or "1.5 GB".)",
      text.size() > kLongestQuote ? "the value" : text));
}

std::string format_size(uint64_t size_bytes) {
  if (size_bytes < kKiB) return fmt::format("{} bytes", size_bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(size_bytes) / kKiB;
  size_t unit = 0;
  for (; value >= kKiB && unit + 1 < kUnits.size(); ++unit) value /= kKiB;
  return fmt::format("{:.{}f} {}", value, value < 100 ? 1 : 0, kUnits.at(unit));
}

}  // namespace overspill
