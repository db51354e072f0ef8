// Writes a file from front to back, of tensors whose bytes a caller produces.
#pragma once

#include <span>
#include <vector>

#include "checkpoint/disk.h"
#include "checkpoint/safetensors.h"

namespace overspill {

inline constexpr uint64_t kProducedBlockBytes = 512 * kKiB;

// Writes a whole file in order, from entries that have producers and a layout that is not aligned.
// Returns each entry's checksum. The file is not synced.
std::vector<uint64_t> write_produced(const Disk& disk, const File& file, const FileLayout& layout,
                                     std::span<const Entry* const> entries);

}  // namespace overspill
