#include "overspill/io_bench.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>

#include "base/noise.h"
#include "base/threads.h"
#include "overspill/error.h"
#include "store/arena.h"
#include "store/block_io.h"
#include "store/drives.h"

namespace overspill {
namespace {

constexpr uint64_t kMostBlocks = uint64_t{1} << 22;  // each has a record in RAM
constexpr uint64_t kMostBufferBytes = kGiB;
constexpr size_t kMostThreads = 256;
constexpr size_t kMostDepth = 256;

void check(const IoBenchOptions& options) {
  if (options.size_bytes == 0) throw ConfigError("The size is 0. Give one such as 4GiB.");
  if (options.block_bytes == 0 || options.block_bytes % kIoAlignment != 0) {
    throw ConfigError(fmt::format(
        "The block size is {} bytes. Give a multiple of 4KiB, such as 1MiB.", options.block_bytes));
  }
  if (options.threads < 1 || options.threads > kMostThreads || options.depth < 1 ||
      options.depth > kMostDepth) {
    throw ConfigError(fmt::format("Give 1 to {} threads and a depth of 1 to {}, not {} and {}.",
                                  kMostThreads, kMostDepth, options.threads, options.depth));
  }
  if (options.block_bytes > kMostBufferBytes / options.threads / options.depth) {
    throw ConfigError(fmt::format("Block size times threads times depth is above {}. Lower one.",
                                  format_size(kMostBufferBytes)));
  }
  if (options.size_bytes / options.block_bytes > kMostBlocks) {
    throw ConfigError(fmt::format(
        "{} is more than {} blocks of {}. Lower the size, or raise the block size.",
        format_size(options.size_bytes), kMostBlocks, format_size(options.block_bytes)));
  }
}

class IoBench {
 public:
  IoBench(const IoBenchOptions& options, Drives& drives, const QueueFactory& new_queue)
      : options_(options),
        size_bytes_(round_up(options.size_bytes, kIoAlignment)),
        drives_(drives),
        buffers_(options.threads * options.depth * options.block_bytes) {
    drives.reserve(size_bytes_);
    for (size_t i = 0; i * options.block_bytes < size_bytes_; ++i) {
      blocks_.push_back(drives.allocate(bytes_of(i)));
    }
    for (size_t i = 0; i < options.threads; ++i) {
      Lane& lane = lanes_.emplace_back(BlockIo(new_queue(), traffic_));
      lane.noise.fill({buffer(i, 0), options.depth * options.block_bytes});
    }
  }

  [[nodiscard]] uint64_t size_bytes() const { return size_bytes_; }

  // Takes each block in turn through a read, a write or both.
  double bytes_per_second(bool reads, bool writes) {
    const auto start = std::chrono::steady_clock::now();
    next_block_ = 0;
    run_together(lanes_.size(), [&](size_t lane) {
      try {
        while (move_batch(lane, reads, writes)) {
        }
      } catch (...) {
        next_block_ = blocks_.size();  // the other threads stop too
        throw;
      }
    });
    if (writes) drives_.flush();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    return static_cast<double>(size_bytes_) * (reads && writes ? 2 : 1) / time.count();
  }

 private:
  struct Lane {
    explicit Lane(BlockIo block_io) : io(std::move(block_io)) {}
    BlockIo io;
    Noise noise;
  };

  bool move_batch(size_t lane, bool reads, bool writes) {
    const size_t first = next_block_.fetch_add(options_.depth);
    std::vector<BlockCopy> batch;
    for (size_t i = first; i < std::min(first + options_.depth, blocks_.size()); ++i) {
      batch.push_back({blocks_[i].get(), {buffer(lane, i - first), bytes_of(i)}});
    }
    if (reads) lanes_[lane].io.read(batch);
    if (writes) {
      for (const BlockCopy& copy : batch) lanes_[lane].noise.stir(copy.data);
      lanes_[lane].io.write(batch);
    }
    return !batch.empty();
  }

  [[nodiscard]] std::byte* buffer(size_t lane, size_t slot) const {
    return buffers_.at((lane * options_.depth + slot) * options_.block_bytes);
  }
  [[nodiscard]] uint64_t bytes_of(size_t block) const {
    return std::min(options_.block_bytes, size_bytes_ - block * options_.block_bytes);
  }

  const IoBenchOptions& options_;
  uint64_t size_bytes_;
  Drives& drives_;
  Arena buffers_;
  Traffic traffic_;
  std::vector<std::shared_ptr<Block>> blocks_;
  std::deque<Lane> lanes_;
  std::atomic<size_t> next_block_ = 0;
};

}  // namespace

IoBenchResult run_io_bench(const IoBenchOptions& options) {
  check(options);
  const BackendChoice choice = choose_backend(options.io);
  const QueueFactory new_queue = queue_factory(choice.backend, options.depth, options.wrap_queue);
  Drives drives(options.paths, new_queue);
  IoBench bench(options, drives, new_queue);

  IoBenchResult result;
  result.size_bytes = bench.size_bytes();
  result.write_bytes_per_second = bench.bytes_per_second(/*reads=*/false, /*writes=*/true);
  result.read_bytes_per_second = bench.bytes_per_second(/*reads=*/true, /*writes=*/false);
  result.mixed_bytes_per_second = bench.bytes_per_second(/*reads=*/true, /*writes=*/true);
  result.io_backend = choice.backend;
  result.direct_io = drives.direct();
  result.drives = drives.stats();
  if (!choice.note.empty()) result.notes.push_back(choice.note);
  if (drives.any_in_memory()) {
    result.notes.emplace_back("A folder is in RAM, so this is not the speed of a drive.");
  } else if (!drives.direct()) {
    result.notes.emplace_back(
        "A folder has no direct I/O. Its pages were dropped from the cache before they were read.");
  }
  return result;
}

}  // namespace overspill
