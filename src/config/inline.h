#pragma once

#include <optional>
#include <string_view>

#include "config/document.h"

namespace overspill {

// A config that stands where a file's name would: as JSON, or as base64 of it, which is how
// launchers pass one on a command line. Nothing if `text` is more likely a name.
std::optional<ConfigDocument> parse_inline(std::string_view text);

}  // namespace overspill
