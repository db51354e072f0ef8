#include "store/block_io.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/checksum.h"
#include "io/transfer.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill {

void BlockIo::read(std::span<const BlockCopy> copies) {
  read_unverified(copies);
  for (const BlockCopy& copy : copies) {
    if (copy.block != nullptr) verify(copy, checksum(copy.data));
  }
}

void BlockIo::write(std::span<const BlockCopy> copies) {
  for (const BlockCopy& copy : copies) copy.block->checksum = checksum(copy.data);
  write_checksummed(copies);
}

void BlockIo::read_unverified(std::span<const BlockCopy> copies) {
  traffic_.bytes_read += run(Direction::kRead, copies);
  for (const auto& [block, data, source, offset_bytes] : copies) {
    if (block == nullptr && source != nullptr) {
      const auto busy = traffic_.busy.interval();
      const auto start = Clock::now();
      traffic_.throttle.serve(data.size());
      source->read(offset_bytes, data, *queue_);
      traffic_.bytes_read += data.size();
      timeline().add(Track::kReads, "read", start, Clock::now(), data.size());
    } else if (block == nullptr) {
      std::memset(data.data(), 0, data.size());
    } else if (block->memory) {
      std::memcpy(data.data(), block->memory->data(), data.size());
    }
  }
}

void BlockIo::verify(const BlockCopy& copy, uint64_t found_checksum) {
  if (found_checksum == copy.block->checksum) return;
  throw StorageError(fmt::format(
      "Damaged data in {}: the {} bytes at offset {} fail their checksum, so they are not what "
      "was written. Check the drive and the machine's memory, or name another drive in `paths`.",
      copy.block->memory ? "memory" : copy.block->file->name(), copy.data.size(),
      copy.block->offset_bytes));
}

void BlockIo::write_checksummed(std::span<const BlockCopy> copies) {
  traffic_.bytes_written += run(Direction::kWrite, copies);
}

uint64_t BlockIo::run(Direction direction, std::span<const BlockCopy> copies) {
  uint64_t total_bytes = 0;
  transfers_.clear();
  for (const auto& [block, data, source, source_offset_bytes] : copies) {
    if (block == nullptr || block->memory) continue;
    const uint64_t padded_bytes = round_up(data.size(), kIoAlignment);
    uint64_t at = 0;
    for (const Block* part = block; at < padded_bytes; part = part->rest.get()) {
      const uint64_t part_bytes = std::min(part->size_bytes, padded_bytes - at);
      append_parts(transfers_,
                   {direction, part->file, data.data() + at, part_bytes, part->offset_bytes},
                   request_bytes_);
      at += part_bytes;
    }
    total_bytes += padded_bytes;
  }
  if (transfers_.empty()) return 0;
  const auto busy = traffic_.busy.interval();
  const auto start = Clock::now();
  traffic_.throttle.serve(total_bytes);
  transfer(*queue_, transfers_);
  const bool reading = direction == Direction::kRead;
  timeline().add(reading ? Track::kReads : Track::kWrites, reading ? "read" : "write", start,
                 Clock::now(), total_bytes);
  return total_bytes;
}

}  // namespace overspill
