#include "launch/lines.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <sstream>
#include <system_error>

#include "config/text.h"
#include "overspill/error.h"

namespace overspill::launch {

void for_each_line(std::string_view bytes, const std::string& file,
                   const std::function<void(std::string_view)>& read) {
  if (bytes.size() > kMaxFileBytes) {
    throw ConfigError(fmt::format("{} is over the limit of 1 MiB. Check that it is the right file.",
                                  valid_utf8(file)));
  }
  std::istringstream text(decode(bytes));
  size_t number = 0;
  for (std::string whole; std::getline(text, whole);) {
    ++number;
    const std::string_view line = trimmed(whole);
    if (line.empty() || line.starts_with('#')) continue;
    try {
      read(line);
    } catch (const ConfigError& error) {
      throw ConfigError(fmt::format("{}, line {}: {}", valid_utf8(file), number, error.what()));
    }
  }
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const std::string_view part = text.substr(0, text.find_first_of(separators));
    if (!trimmed(part).empty()) parts.push_back(trimmed(part));
    text.remove_prefix(std::min(part.size() + 1, text.size()));
  }
  return parts;
}

std::optional<int> whole_number(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || text.starts_with('-')) return std::nullopt;
  return number;
}

}  // namespace overspill::launch
