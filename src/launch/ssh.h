// Command lines for a POSIX shell, and the ssh that carries them to another host.
#pragma once

#include <string>
#include <string_view>

#include "launch/options.h"

namespace overspill::launch {

// The shell reads the result as one word, with nothing expanded.
std::string shell_word(std::string_view text);
std::string shell_line(const Words& words);

// Words of the form NAME=VALUE, each followed by a space.
std::string shell_assignments(const Environment& variables);

// ssh and its options, up to the host. Throws ConfigError for a --launcher or --launcher_args that
// ssh cannot stand in for.
Words ssh_command(const Options& options, const Environment& own);

}  // namespace overspill::launch
