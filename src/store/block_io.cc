#include "store/block_io.h"

#include <fmt/format.h>

#include <cstring>

#include "base/checksum.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill {

void BlockIo::read(std::span<const BlockCopy> copies) {
  traffic_.bytes_read += run(Direction::kRead, copies);
  for (const auto& [block, data] : copies) {
    if (block == nullptr) {
      std::memset(data.data(), 0, data.size());
    } else if (checksum(data) != block->checksum) {
      throw StorageError(fmt::format(
          "Damaged data in {}: the {} bytes at offset {} fail their checksum, so they are not what "
          "was written. Check the drive and the machine's memory, or name another drive in "
          "`paths`.",
          block->file->name(), data.size(), block->offset_bytes));
    }
  }
}

void BlockIo::write(std::span<const BlockCopy> copies) {
  for (const auto& [block, data] : copies) block->checksum = checksum(data);
  traffic_.bytes_written += run(Direction::kWrite, copies);
}

uint64_t BlockIo::run(Direction direction, std::span<const BlockCopy> copies) {
  uint64_t total_bytes = 0;
  transfers_.clear();
  for (const auto& [block, data] : copies) {
    if (block == nullptr) continue;
    const uint64_t padded_bytes = round_up(data.size(), kIoAlignment);
    transfers_.push_back({direction, block->file, data.data(), padded_bytes, block->offset_bytes});
    total_bytes += padded_bytes;
  }
  if (!transfers_.empty()) transfer(*queue_, transfers_);
  return total_bytes;
}

}  // namespace overspill
