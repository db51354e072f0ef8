#pragma once

#include <cstdint>
#include <filesystem>

#include "simulator/tally.h"

namespace overspill::simulator {

// One job's life: it trains, saves, crashes and resumes, on the real store, engine and checkpoint
// code. Calls `fail` if a promise is broken. With `trace`, each action is printed.
void run_scenario(uint64_t seed, const std::filesystem::path& scratch, Tally& tally, bool trace);

}  // namespace overspill::simulator
