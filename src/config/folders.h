#pragma once

#include <optional>
#include <string>

namespace overspill {

// Replaces a leading ~ or ~user, as a shell does. Nothing if that home folder is not known.
std::optional<std::string> expand_home(const std::string& path);

}  // namespace overspill
