#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <span>

namespace overspill::cli {

// Lists `overspill launch` in the help.
void add_launch(CLI::App& app);

// The exit status, if the arguments ask for `launch` or for a step of it on a host. It parses them
// itself, since those after the script are the script's.
std::optional<int> run_launch(std::span<char*> argv);

}  // namespace overspill::cli
