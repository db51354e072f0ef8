#pragma once

#include <CLI/CLI.hpp>

namespace overspill::cli {

// `overspill bench io` and `overspill bench checkpoint`.
void add_bench(CLI::App& app);

}  // namespace overspill::cli
