#include "store/striping.h"

#include <gtest/gtest.h>

#include <array>
#include <numeric>
#include <random>

#include "overspill/size.h"
#include "store/drives.h"
#include "support/slow_queue.h"
#include "support/temp_folder.h"

namespace overspill {
namespace {

using Shares = std::vector<uint64_t>;

TEST(Striping, SharesFollowSpeedUntilADriveIsFull) {
  const auto divide = [](uint64_t fast_room, uint64_t total) {
    return divide_among(std::array<DriveOffer, 3>{{{1, kGiB}, {4, fast_room}, {1, kGiB}}}, total);
  };
  EXPECT_EQ(divide(kGiB, 60 * kMiB), (Shares{10 * kMiB, 40 * kMiB, 10 * kMiB}));
  EXPECT_EQ(divide(20 * kMiB, 60 * kMiB), (Shares{20 * kMiB, 20 * kMiB, 20 * kMiB}));
  EXPECT_EQ(divide(0, 60 * kMiB), (Shares{30 * kMiB, 0, 30 * kMiB}));
  EXPECT_EQ(divide(kMiB + 1, 5 * kGiB), (Shares{kGiB, kMiB, kGiB}));
}

TEST(Striping, AnyTotalThatFitsIsPlaced) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::vector<DriveOffer> offers(1 + random() % 6);
    uint64_t room_bytes = 0;
    for (DriveOffer& offer : offers) {
      offer = {1 + static_cast<double>(random() % 1000), random() % (uint64_t{2} << random() % 45)};
      room_bytes += round_down(offer.room_bytes, kIoAlignment);
    }
    const uint64_t total = round % 4 == 0 ? room_bytes : random() % (room_bytes + 1);
    const Shares shares = divide_among(offers, total);
    ASSERT_EQ(std::reduce(shares.begin(), shares.end()), round_up(total, kIoAlignment)) << round;
    for (size_t i = 0; i < offers.size(); ++i) ASSERT_LE(shares[i], offers[i].room_bytes);
  }
}

TEST(Striping, LikeSpeedsAreLevelled) {
  EXPECT_EQ(level_speeds({105, 400, 100, 118, 440}),
            (std::vector<double>{100, 400, 100, 100, 400}));
}

// /dev/shm stands in for a second drive. The mock is far slower than either.
TEST(Striping, AFasterDriveHoldsMoreOfEveryStretch) {
  const TempFolder slow;
  if (access("/dev/shm", W_OK) != 0) GTEST_SKIP() << "needs /dev/shm as a second file system";
  const TempFolder fast("/dev/shm");
  if (File::scratch(slow.path()).device_id() == File::scratch(fast.path()).device_id()) {
    GTEST_SKIP() << "the temporary folder is on /dev/shm too";
  }
  SlowDrives mock;
  mock.limit(slow.path(), 2e6);
  mock.limit(fast.path(), 10e6);
  Drives drives(std::vector<std::filesystem::path>{slow.path(), fast.path()},
                queue_factory(IoBackend::kThreads, 8, mock.wrapper()));
  const auto speed = [&](size_t i) { return drives.stats()[i].bytes_per_second.value_or(0); };
  EXPECT_LE(speed(0), 2e6);
  EXPECT_GT(speed(1), speed(0));

  drives.reserve(8 * kMiB);
  std::vector<std::shared_ptr<Block>> blocks;
  for (uint64_t count = 1; count <= 120; ++count) {
    blocks.push_back(drives.allocate(64 * kKiB));
    const double fair = static_cast<double>(count) * speed(1) / (speed(0) + speed(1));
    ASSERT_NEAR(static_cast<double>(drives.stats()[1].stored_bytes) / (64 * kKiB), fair, 1.1);
  }
}

}  // namespace
}  // namespace overspill
