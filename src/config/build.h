#pragma once

#include "config/document.h"
#include "overspill/config.h"

namespace overspill {

// Runs every reader over `documents`, each of which overrides those before it. Throws
// ConfigError.
Config build_config(ConfigDocuments documents);

}  // namespace overspill
