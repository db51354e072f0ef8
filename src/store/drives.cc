#include "store/drives.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

#include "base/threads.h"
#include "overspill/error.h"
#include "overspill/medium.h"
#include "overspill/size.h"
#include "store/striping.h"

namespace overspill {
namespace {

constexpr uint64_t kLeastGrowthBytes = 4 * kMiB;

}  // namespace

Drives::Drives(std::span<const std::filesystem::path> folders, const QueueFactory& new_queue) {
  if (folders.empty()) throw ConfigError("No folder to spill to. Name one in `paths`.");
  std::map<uint64_t, size_t> index_by_id;
  std::vector<std::filesystem::path> one_on_each;
  for (const auto& folder : folders) {
    Drive& drive = drives_.emplace_back(folder);
    drive.device = index_by_id.emplace(drive.file.device_id(), devices_.size()).first->second;
    if (drive.device == devices_.size()) {
      devices_.emplace_back();
      one_on_each.push_back(folder);
    }
    devices_[drive.device].drives.push_back(&drive);
  }
  if (devices_.size() == 1) return;
  const std::vector<double> speeds = level_speeds(measure_speeds(one_on_each, new_queue));
  for (Drive& drive : drives_) {
    Device& device = devices_[drive.device];
    device.speed = speeds[drive.device];
    drive.share = speeds[drive.device] / static_cast<double>(device.drives.size());
  }
}

void Drives::Drive::grow(uint64_t extra_bytes) {
  const uint64_t capacity = space.capacity_bytes() + round_up(extra_bytes, kIoAlignment);
  file.allocate(capacity);
  space.resize(capacity);
}

void Drives::reserve(uint64_t total_bytes, uint64_t spare_bytes) {
  const std::scoped_lock lock(mutex_);
  uint64_t held_bytes = 0;
  for (const Drive& drive : drives_) held_bytes += drive.space.capacity_bytes();
  if (total_bytes <= held_bytes) return;

  std::vector<DriveOffer> offers;
  offers.reserve(drives_.size());
  for (const Drive& drive : drives_) {
    const Device& device = devices_[drive.device];
    const size_t sharers = device.drives.size();
    const uint64_t free_bytes = std::max(drive.file.free_bytes(), spare_bytes) - spare_bytes;
    offers.push_back({device.speed.value_or(1) / static_cast<double>(sharers),
                      drive.space.capacity_bytes() + free_bytes / sharers});
  }
  const std::vector<uint64_t> shares = divide_among(offers, total_bytes);
  if (const uint64_t found = std::reduce(shares.begin(), shares.end()); found < total_bytes) {
    std::string names;
    for (const Drive& drive : drives_) names += (names.empty() ? "" : " and ") + drive.file.name();
    throw StorageError(fmt::format(
        "Not enough disk space for {}: {} more are needed and {} are free. Free some space, name "
        "a larger drive in `paths`, or raise `memory`.",
        names, format_size(total_bytes - held_bytes), format_size(found - held_bytes)));
  }
  for (size_t i = 0; i < drives_.size(); ++i) {
    Drive& drive = drives_[i];
    drive.grow(shares[i] - std::min(shares[i], drive.space.capacity_bytes()));
    // A fast drive that is small then holds a part of every tensor, and not all of the first ones.
    drive.share = static_cast<double>(shares[i] + 1);
  }
}

std::shared_ptr<Block> Drives::allocate(uint64_t size_bytes) {
  const std::scoped_lock lock(mutex_);
  // The drive that is furthest below its share comes first.
  std::vector<Drive*> order;
  order.reserve(drives_.size());
  for (Drive& drive : drives_) order.push_back(&drive);
  std::ranges::sort(order, {}, [size_bytes](const Drive* drive) {
    return static_cast<double>(drive->space.used_bytes() + size_bytes) / drive->share;
  });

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

void Drives::flush() const {
  run_together(drives_.size(), [this](size_t i) { drives_[i].file.flush(); });
}

std::vector<std::string> Drives::notes() const {
  std::vector<std::string> notes;
  for (const Device& device : devices_) {
    const std::filesystem::path& folder = device.drives.front()->folder;
    Backing backing = find_backing(folder);
    if (device.drives.front()->file.in_memory()) {
      backing.medium = Medium::kRam;  // even with no /proc
    }
    if (const auto drawback = drawback_of(backing.medium)) {
      notes.push_back(fmt::format("The folder {} is {}. {} {}", folder.string(), backing.describe(),
                                  drawback->problem, drawback->cure));
    }
  }
  if (!direct()) {
    notes.emplace_back(
        "A folder in `paths` has no direct I/O, so ordinary file I/O through the page cache is "
        "used. A local ext4 or XFS folder is faster.");
  }
  return notes;
}

std::vector<DriveStats> Drives::stats() const {
  const std::scoped_lock lock(mutex_);
  std::vector<DriveStats> stats;
  stats.reserve(drives_.size());
  for (const Drive& drive : drives_) {
    stats.push_back({drive.folder, drive.space.used_bytes(), devices_[drive.device].speed});
  }
  return stats;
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
