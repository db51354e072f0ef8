#include "overspill/io_bench.h"

#include <gtest/gtest.h>

#include <array>
#include <mutex>
#include <set>

#include "base/checksum.h"
#include "overspill/error.h"
#include "support/faulty_queue.h"
#include "support/slow_queue.h"
#include "support/temp_folder.h"

namespace overspill {
namespace {

IoBenchOptions small(const TempFolder& folder, const FaultyQueue::Hook& hook = {}) {
  IoBenchOptions options;
  options.paths = {folder.path()};
  options.size_bytes = 3 * kMiB + 1;
  options.block_bytes = 256 * kKiB;
  options.threads = 3;
  if (hook) {
    options.wrap_queue = [hook](std::unique_ptr<IoQueue> real) {
      return std::make_unique<FaultyQueue>(std::move(real), hook);
    };
  }
  return options;
}

TEST(IoBench, WritesNoPageTwiceAndEveryByteValueAsOften) {
  const TempFolder folder;
  std::mutex mutex;
  std::set<uint64_t> pages;
  std::array<double, 256> counts{};
  uint64_t read_bytes = 0;
  const IoBenchResult result = run_io_bench(small(folder, [&](const IoRequest& request) {
    const std::scoped_lock lock(mutex);
    const std::span data(request.data, request.size_bytes);
    if (request.direction == Direction::kRead) {
      read_bytes += data.size();
      return Fault{};
    }
    for (const std::byte value : data) ++counts.at(static_cast<size_t>(value));
    for (size_t at = 0; at < data.size(); at += kIoAlignment) {
      pages.insert(checksum(data.subspan(at, kIoAlignment)));
    }
    return Fault{};
  }));
  EXPECT_EQ(result.size_bytes, 3 * kMiB + kIoAlignment);
  EXPECT_EQ(read_bytes, 2 * result.size_bytes);
  EXPECT_EQ(pages.size(), 2 * result.size_bytes / kIoAlignment);
  const double even = 2.0 * static_cast<double>(result.size_bytes) / 256;
  for (const double count : counts) EXPECT_NEAR(count, even, even / 8);
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST(IoBench, NeverReportsMoreThanTheDriveDelivers) {
  const TempFolder folder;
  SlowDrives mock;
  mock.limit(folder.path(), 50e6);
  IoBenchOptions options = small(folder);
  options.wrap_queue = mock.wrapper();
  const IoBenchResult result = run_io_bench(options);
  for (const double speed : {result.write_bytes_per_second, result.read_bytes_per_second,
                             result.mixed_bytes_per_second}) {
    EXPECT_GT(speed, 0);
    EXPECT_LE(speed, 50e6);
  }
}

TEST(IoBench, ADriveThatLiesOrFailsGetsNoFigure) {
  const TempFolder folder;
  for (const Fault& fault : {Fault{.drop = true}, Fault{.error = EIO}, Fault{.flip_bit = 9}}) {
    const auto hook = [&](const IoRequest& request) {
      return request.offset_bytes == kMiB ? fault : Fault{};
    };
    IoBenchOptions options = small(folder, hook);
    // Of several threads, one might still have the block in its buffer when the read is dropped.
    if (fault.drop) options.threads = 1;
    EXPECT_THROW(run_io_bench(options), StorageError);
  }
}

}  // namespace
}  // namespace overspill
