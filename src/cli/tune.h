#pragma once

#include <CLI/CLI.hpp>

namespace overspill::cli {

// `overspill tune`.
void add_tune(CLI::App& app);

}  // namespace overspill::cli
