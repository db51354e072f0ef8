// For guessing what a user who mistyped a name meant.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <string_view>

namespace overspill {

// Levenshtein's distance.
size_t edit_distance(std::string_view from, std::string_view to);

// The first of the items whose names are closest to `typed`. There must be an item.
template <typename Items, typename Name = std::identity>
const auto& nearest_to(std::string_view typed, const Items& items, Name name_of = {}) {
  return *std::ranges::min_element(
      items, {}, [&](const auto& item) { return edit_distance(typed, name_of(item)); });
}

}  // namespace overspill
