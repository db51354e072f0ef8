#include "cli/spelling.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace overspill::cli {
namespace {

// Levenshtein's distance, one row of the table at a time.
size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char letter : from) {
    size_t diagonal = row.front()++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string nearest_name(std::string_view typed, std::span<const std::string> names) {
  return *std::ranges::min_element(
      names, {}, [&](const std::string& name) { return edit_distance(typed, name); });
}

}  // namespace overspill::cli
