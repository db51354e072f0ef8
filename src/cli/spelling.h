// What a user who mistyped a name probably meant.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace overspill::cli {

// The name that is the fewest edits away from `typed`; the first of those that tie. `names` must
// not be empty.
std::string nearest_name(std::string_view typed, std::span<const std::string> names);

}  // namespace overspill::cli
