#pragma once

#include <CLI/CLI.hpp>

namespace overspill::cli {

// `overspill bench io`.
void add_bench(CLI::App& app);

}  // namespace overspill::cli
