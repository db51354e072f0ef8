#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "overspill/error.h"
#include "store/block_io.h"
#include "store/budget.h"
#include "store/drives.h"
#include "store/range_allocator.h"
#include "support/temp_folder.h"

namespace overspill {
namespace {

TEST(RangeAllocator, NeverOverlapsAndJoinsWhatIsFreed) {
  constexpr uint64_t kCapacity = 1000;
  RangeAllocator space;
  space.resize(kCapacity);
  std::mt19937 random(1);
  std::array<bool, kCapacity> taken{};
  std::vector<std::pair<uint64_t, uint64_t>> held;
  for (int i = 0; i < 5000; ++i) {
    const uint64_t size = 1 + random() % 60;
    if (const auto offset = random() % 2 == 0 ? space.allocate(size) : std::nullopt) {
      for (uint64_t at = *offset; at < *offset + size; ++at) {
        ASSERT_FALSE(std::exchange(taken.at(at), true));
      }
      held.emplace_back(*offset, size);
    } else if (!held.empty() && random() % 4 != 0) {
      std::swap(held[random() % held.size()], held.back());
      space.release(held.back().first, held.back().second);
      std::fill_n(taken.begin() + held.back().first, held.back().second, false);
      held.pop_back();
    }
    ASSERT_EQ(space.used_bytes(), std::ranges::count(taken, true));
  }
  for (const auto& [offset, size] : held) space.release(offset, size);
  space.resize(600);
  EXPECT_EQ(space.allocate(601), std::nullopt);
  EXPECT_EQ(space.allocate(600), 0);
}

TEST(Budget, TheMinimumIsExactAndWithinItsBound) {
  for (const uint64_t largest : {uint64_t{0}, uint64_t{1}, 5 * kMiB + 1, 1900 * kMiB, 5 * kGiB}) {
    const Demand demand{.largest_tensor_bytes = largest};
    const uint64_t minimum = minimum_budget(demand);
    EXPECT_LE(minimum, 16 * kMiB + 3 * largest);
    EXPECT_THROW(divide_budget(minimum - 1, demand), ConfigError);
    for (const uint64_t budget : {minimum, minimum + 12345, 2 * minimum, minimum + 64 * kGiB}) {
      const Layout layout = divide_budget(budget, demand);
      EXPECT_GE(layout.window_bytes, 2 * largest);
      EXPECT_LE(layout.resident_bytes + layout.window_bytes + layout.staging_bytes + largest,
                budget);
    }
  }
}

TEST(Drives, StripeBlocksReuseThemAndLeaveNoFile) {
  const TempFolder first;
  const TempFolder second;
  Drives drives(std::vector<std::filesystem::path>{first.path(), second.path()}, {});
  drives.reserve(8 * kMiB);
  for (int round = 0; round < 3; ++round) {
    std::vector<std::shared_ptr<Block>> blocks(16);
    for (auto& block : blocks) block = drives.allocate(512 * kKiB);
    EXPECT_EQ(std::ranges::count(blocks, blocks.front()->file, &Block::file), 8);
  }
  EXPECT_EQ(drives.capacity_bytes(), 8 * kMiB);
  EXPECT_TRUE(std::filesystem::is_empty(first.path()));
}

TEST(Drives, UseEveryGapBeforeTheyGrow) {
  const TempFolder folder;
  Drives drives(std::vector<std::filesystem::path>{folder.path(), folder.path()}, {});
  drives.reserve(32 * kIoAlignment);
  std::vector<std::shared_ptr<Block>> blocks(32);
  for (auto& block : blocks) block = drives.allocate(kIoAlignment);
  std::erase_if(blocks, [](const auto& block) { return block->offset_bytes / kIoAlignment % 2; });
  const auto scattered = drives.allocate(16 * kIoAlignment);
  EXPECT_EQ(drives.capacity_bytes(), 32 * kIoAlignment);

  Traffic traffic;
  BlockIo io(make_queue(IoBackend::kThreads, 4), traffic, kMaxChunkBytes);
  const IoBuffer buffer(16 * kIoAlignment);
  const std::span data(buffer.data(), buffer.size_bytes() - 5);
  for (size_t i = 0; i < data.size(); ++i) data[i] = static_cast<std::byte>(i % 251);
  const std::vector<std::byte> expected(data.begin(), data.end());
  io.write(std::array{BlockCopy{scattered.get(), data}});
  for (const auto& block : blocks) io.write(std::array{BlockCopy{block.get(), data.first(99)}});
  std::ranges::fill(data, std::byte{0});
  io.read(std::array{BlockCopy{scattered.get(), data}});
  EXPECT_TRUE(std::ranges::equal(data, expected));
}

TEST(Drives, RefuseWhatTheDiskCannotHoldWithoutTakingAny) {
  const TempFolder folder;
  Drives drives(std::vector<std::filesystem::path>{folder.path(), folder.path()}, {});
  // Each folder alone would have room for its half.
  EXPECT_THROW(drives.reserve(std::filesystem::space(folder.path()).available / 2 * 3),
               StorageError);
  EXPECT_EQ(drives.capacity_bytes(), 0);
}

}  // namespace
}  // namespace overspill
