// The variables that a job gets from the launcher's own, and from .deepspeed_env. A bad file
// throws ConfigError.
#pragma once

#include <string>
#include <string_view>

#include "launch/options.h"

namespace overspill::launch {

Environment current_environment();

// Empty if it is not set.
std::string value_of(const Environment& environment, const std::string& name);

// Lines of NAME=VALUE. A value is text: nothing in it is expanded.
Environment parse_environment_file(std::string_view bytes, const std::string& file,
                                   const Warn& warn);

// From the home folder and then the current one. DS_ENV_FILE names another file.
Environment read_environment_files(const Environment& own, const Warn& warn);

// Those of `own` that other hosts need too.
Environment forwarded_variables(const Environment& own);

}  // namespace overspill::launch
