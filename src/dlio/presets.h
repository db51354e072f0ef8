// The checkpointing workloads of MLPerf Storage, by name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "config/document.h"

namespace overspill::dlio {

struct Preset {
  ConfigDocument workload;
  uint64_t ranks;  // of the whole job, in the closed division
};

// Returns nothing for a file, even one that has a preset's name.
std::optional<Preset> find_preset(const std::filesystem::path& name);
std::string preset_names();

}  // namespace overspill::dlio
