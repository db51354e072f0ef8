#include "store/drives.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <vector>

#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill {
namespace {

constexpr uint64_t kLeastGrowthBytes = 4 * kMiB;

}  // namespace

Drives::Drives(std::span<const std::filesystem::path> folders) {
  if (folders.empty()) throw ConfigError("No folder to spill to. Name one in `paths`.");
  for (const auto& folder : folders) drives_.emplace_back(folder);
}

void Drives::Drive::grow(uint64_t extra_bytes) {
  const uint64_t capacity = space.capacity_bytes() + round_up(extra_bytes, kIoAlignment);
  file.allocate(capacity);
  space.resize(capacity);
}

void Drives::reserve(uint64_t total_bytes) {
  const std::scoped_lock lock(mutex_);
  uint64_t missing = total_bytes;
  std::map<uint64_t, uint64_t> free_by_device;  // folders may share a file system
  std::vector<std::pair<uint64_t, Drive*>> by_free_space;
  for (Drive& drive : drives_) {
    missing -= std::min(missing, drive.space.capacity_bytes());
    const uint64_t free_bytes = round_down(drive.file.free_bytes(), kIoAlignment);
    free_by_device[drive.file.device_id()] = free_bytes;
    by_free_space.emplace_back(free_bytes, &drive);
  }
  if (missing == 0) return;

  // Equal shares; what a small drive cannot take goes to the larger ones.
  std::ranges::sort(by_free_space);
  const uint64_t wanted = missing;
  std::vector<uint64_t> shares;
  for (const auto& [ignored, drive] : by_free_space) {
    uint64_t& free_bytes = free_by_device[drive->file.device_id()];
    const uint64_t even = divide_up(missing, drives_.size() - shares.size());
    shares.push_back(std::min(round_up(even, kIoAlignment), free_bytes));
    free_bytes -= shares.back();
    missing -= std::min(missing, shares.back());
  }
  if (missing > 0) {
    std::string names;
    for (const Drive& drive : drives_) names += (names.empty() ? "" : " and ") + drive.file.name();
    throw StorageError(fmt::format(
        "Not enough disk space for {}: {} more are needed and {} are free. Free some space, name "
        "a larger drive in `paths`, or raise `memory`.",
        names, format_size(wanted), format_size(wanted - missing)));
  }
  for (size_t i = 0; i < shares.size(); ++i) by_free_space[i].second->grow(shares[i]);
}

std::shared_ptr<Block> Drives::allocate(uint64_t size_bytes) {
  const std::scoped_lock lock(mutex_);
  // The emptiest drive first, which stripes consecutive chunks.
  std::vector<Drive*> order;
  order.reserve(drives_.size());
  for (Drive& drive : drives_) order.push_back(&drive);
  std::ranges::sort(order, {}, [](const Drive* drive) { return drive->space.used_bytes(); });

  for (Drive* drive : order) {
    auto offset = drive->space.allocate(size_bytes);
    if (!offset) {
      const uint64_t usual = std::max(kLeastGrowthBytes, drive->space.capacity_bytes() / 32);
      const uint64_t free_bytes = drive->file.free_bytes();
      if (free_bytes < size_bytes && drive != order.back()) continue;
      drive->grow(std::max(size_bytes, std::min(usual, free_bytes / 2)));
      offset = drive->space.allocate(size_bytes);
    }
    if (offset) return make_block(*drive, *offset, size_bytes);
  }
  throw StorageError("No scratch file has room left. Free some disk space.");
}

std::shared_ptr<Block> Drives::make_block(Drive& drive, uint64_t offset_bytes,
                                          uint64_t size_bytes) {
  return {new Block{.file = &drive.file, .offset_bytes = offset_bytes},
          [this, &drive, size_bytes](const Block* block) {
            const std::scoped_lock lock(mutex_);
            drive.space.release(block->offset_bytes, size_bytes);
            delete block;
          }};
}

bool Drives::direct() const {
  return std::ranges::all_of(drives_, [](const Drive& drive) { return drive.file.direct(); });
}

uint64_t Drives::capacity_bytes() const {
  const std::scoped_lock lock(mutex_);
  uint64_t total = 0;
  for (const Drive& drive : drives_) total += drive.space.capacity_bytes();
  return total;
}

}  // namespace overspill
