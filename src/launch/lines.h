// What the readers of the launcher's small files and lists share.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace overspill::launch {

inline constexpr size_t kMaxFileBytes = size_t{1} << 20U;

// Decodes `bytes`, and calls `read` with each trimmed line that is neither blank nor a comment. A
// ConfigError from it gets the name of the file and the number of the line.
void for_each_line(std::string_view bytes, const std::string& file,
                   const std::function<void(std::string_view)>& read);

// The parts are trimmed, and empty ones are left out.
std::vector<std::string_view> split(std::string_view text, std::string_view separators);

// Digits and nothing else.
std::optional<int> whole_number(std::string_view text);

}  // namespace overspill::launch
