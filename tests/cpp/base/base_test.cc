#include <gtest/gtest.h>

#include <cstdlib>
#include <set>
#include <vector>

#include "base/checksum.h"
#include "base/process_memory.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill {
namespace {

TEST(ProcessMemory, CountsAllocationsPastFourGiB) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "A sanitizer replaces glibc's allocator.";
#endif
  const auto before_bytes = static_cast<double>(allocated_bytes());
  std::vector<void*> blocks(10);
  for (void*& block : blocks) block = std::malloc(kGiB / 2);  // never touched, so never resident
  EXPECT_NEAR(static_cast<double>(allocated_bytes()) - before_bytes, 5 * kGiB, kMiB);
  for (void* block : blocks) std::free(block);
  EXPECT_NEAR(static_cast<double>(allocated_bytes()), before_bytes, kMiB);
}

TEST(Size, RoundsOnEitherSideOfAUnit) {
  EXPECT_EQ(round_up(0, 4096), 0);
  EXPECT_EQ(round_up(4096, 4096), 4096);
  EXPECT_EQ(round_up(4 * kGiB + 1, 4096), 4 * kGiB + 4096);
  EXPECT_EQ(round_down(4095, 4096), 0);
  EXPECT_EQ(round_down(4 * kGiB + 4097, 4096), 4 * kGiB + 4096);
  EXPECT_EQ(divide_up(4097, 4096), 2);
}

TEST(Size, ReadsDecimalAndBinaryUnits) {
  EXPECT_EQ(parse_size("0"), 0);
  EXPECT_EQ(parse_size("12 bytes"), 12);
  EXPECT_EQ(parse_size("1e9"), 1'000'000'000);
  EXPECT_EQ(parse_size("500 MB"), 500'000'000);
  EXPECT_EQ(parse_size("4GiB"), 4'294'967'296);
  EXPECT_EQ(parse_size("1.5g"), 1'610'612'736);
  EXPECT_EQ(parse_size("512Mi"), 536'870'912);
  EXPECT_EQ(parse_size(" 2 tb\n"), 2'000'000'000'000);
}

TEST(Size, RefusesWhatIsNotASize) {
  for (const char* text : {"", " ", "GiB", "-1", "-4GiB", "4 GiBs", "4 G B", "1,5 GB", "1.2.3",
                           "nan", "inf", "1e30", "1e999", "9999999 TiB", "0x10"}) {
    EXPECT_THROW(parse_size(text), ConfigError) << text;
  }
}

TEST(Size, IsWrittenInAFormThatReadsBack) {
  EXPECT_EQ(format_size(1023), "1023 bytes");
  EXPECT_EQ(format_size(1024), "1.0 KiB");
  EXPECT_EQ(format_size(512 * kMiB), "512 MiB");
  EXPECT_EQ(format_size(1536 * kMiB), "1.5 GiB");
  EXPECT_EQ(format_size(UINT64_MAX), "16777216 TiB");
  for (const uint64_t size : {uint64_t{7}, 3 * kKiB, 1536 * kMiB, 2048 * kGiB}) {
    EXPECT_EQ(parse_size(format_size(size)), size);
  }
}

TEST(Checksum, IsXxh3) { EXPECT_EQ(checksum({}), 0x2D06800538D394C2); }

// XXH3 has separate code for up to 3, 8, 16, 128 and 240 bytes, and for more.
TEST(Checksum, SeesEveryBitAndTheLength) {
  std::set<uint64_t> seen;
  for (const size_t size : {1, 4, 9, 17, 129, 241, 1025}) {
    std::vector<std::byte> data(size);
    ASSERT_TRUE(seen.insert(checksum(data)).second) << size;
    for (size_t bit = 0; bit < size * 8; ++bit) {
      data[bit / 8] = std::byte{1} << (bit % 8);
      ASSERT_TRUE(seen.insert(checksum(data)).second) << "bit " << bit << " of " << size;
      data[bit / 8] = {};
    }
  }
}

TEST(Checksum, DoesNotDependOnTheAddress) {
  std::vector<std::byte> data(5000);
  for (size_t i = 0; i < data.size(); ++i) data[i] = static_cast<std::byte>(i * 7);
  const uint64_t expected = checksum(data);
  for (size_t shift = 1; shift <= 64; ++shift) {
    data.insert(data.begin(), std::byte{});
    EXPECT_EQ(checksum(std::span(data).subspan(shift)), expected);
  }
}

}  // namespace
}  // namespace overspill
