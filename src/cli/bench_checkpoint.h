#pragma once

#include <CLI/CLI.hpp>

namespace overspill::cli {

// `overspill bench checkpoint`.
void add_bench_checkpoint(CLI::App& bench);

}  // namespace overspill::cli
