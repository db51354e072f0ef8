#pragma once

#include <span>
#include <vector>

#include "checkpoint/disk.h"
#include "checkpoint/safetensors.h"

namespace overspill {

inline constexpr uint64_t kProducedBlockBytes = 512 * kKiB;

// The wider types come first, so that every element is aligned. The entries lie in one array.
void sort_by_width(std::vector<const Entry*>& entries);

FileLayout lay_out(std::span<const Entry* const> entries, bool aligned);

// Writes a whole file in order, from entries that have producers and a layout that is not aligned.
// Returns each entry's checksum. The file is not synced.
std::vector<uint64_t> write_produced(const Disk& disk, const File& file, const FileLayout& layout,
                                     std::span<const Entry* const> entries);

}  // namespace overspill
