#pragma once

#include <CLI/CLI.hpp>

namespace overspill::cli {

// `overspill doctor`.
void add_doctor(CLI::App& app);

}  // namespace overspill::cli
