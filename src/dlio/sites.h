// Where the ranks run and store, and what follows from that for all of them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "dlio/layout.h"

namespace overspill::dlio {

// One rank's machine, and its view of the folder.
struct Site {
  std::string host;
  std::string volume;       // equal for ranks that draw on the same space
  bool local = true;        // a drive or the RAM of that machine
  uint64_t free_bytes = 0;  // 0 if the run only reads
  bool direct = false;      // has direct I/O
  bool in_memory = false;
};

// `folder` exists. If `writes`, a scratch file tests it; otherwise `direct` and `in_memory` are
// left to the caller.
Site examine_site(const std::filesystem::path& folder, bool writes);

// Throws ConfigError if the ranks that share a volume would overfill it.
void check_space(const Layout& layout, std::span<const Site> sites);

uint64_t count_hosts(std::span<const Site> sites);

// For each rank, whose files it reads under the rank shift: those of a rank on the next machine,
// however mpirun placed them, or of the next rank if there is one machine. Throws ConfigError if
// that rank's files are out of reach.
std::vector<uint64_t> shifted_sources(std::span<const Site> sites);

}  // namespace overspill::dlio
