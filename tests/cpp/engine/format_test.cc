// Tensors in other formats than plain arrays, and tensors with a source.
#include <gtest/gtest.h>

#include <atomic>

#include "base/checksum.h"
#include "engine/rig.h"
#include "overspill/error.h"
#include "overspill/snapshot.h"
#include "support/byte_blocks.h"
#include "support/errors.h"

namespace overspill {
namespace {

constexpr size_t kChunkFloats = 131072;
constexpr size_t kOddCount = 2 * kChunkFloats + 300;  // ends in a partly filled block

// Element i is the float i.
class RampSource : public Source {
 public:
  void read(uint64_t offset_bytes, std::span<std::byte> data, IoQueue& /*queue*/) const override {
    if (broken) throw StorageError("the source is gone");
    const uint64_t first = offset_bytes / sizeof(float);
    const Floats values = ramp(data.size() / sizeof(float), static_cast<float>(first));
    std::memcpy(data.data(), values.data(), data.size());
    bytes_read += data.size();
  }

  bool broken = false;
  mutable std::atomic<uint64_t> bytes_read = 0;
};

Floats snapshot_values(Snapshot& snapshot) {
  Floats values(kOddCount);
  snapshot.drain(std::array<size_t, 1>{0}, [&](const Snapshot::Chunk& chunk, IoQueue&) {
    EXPECT_EQ(chunk.checksum, checksum(chunk.data));
    std::memcpy(&values[chunk.offset_bytes / sizeof(float)], chunk.data.data(), chunk.data.size());
  });
  return values;
}

// With the first budget every tensor passes through the disk, and with the second none does.
class Stored : public testing::TestWithParam<uint64_t> {};
INSTANTIATE_TEST_SUITE_P(, Stored, testing::Values(kTightBytes + kMiB, 64 * kMiB));

TEST_P(Stored, MomentsInBlocksAreDecodedAndEncodedAroundEachStep) {
  Rig rig(GetParam());
  Floats expected = ramp(kOddCount, 0);
  const TensorRef weight = rig.weight(expected);
  const std::vector moments{rig->create_state(kByteBlocks, kOddCount),
                            rig->create_state(DType::kFloat32, kOddCount)};
  EXPECT_EQ(moments[0]->chunk_bytes(), 33 * kIoAlignment);  // 512 blocks, and padding
  EXPECT_EQ(moments[0]->size_bytes(), 2 * 33 * kIoAlignment + 2 * 260);

  Floats mean(round_up(kOddCount, 256));
  Floats square(kOddCount);
  std::vector<std::byte> blocks(kByteBlocks.size_bytes(kOddCount));
  for (int64_t step = 1; step <= 3; ++step) {
    Floats gradient(kOddCount);
    for (size_t i = 0; i < kOddCount; ++i) gradient[i] = std::sin(static_cast<float>(i * step));
    const UpdateRule rule{.step = step, .lr = 1};
    rig->defer_update(rule, {weight, nullptr, rig.weight(gradient), moments});
    rig.many_weights(4);

    apply_update(rule, {.count = kOddCount,
                        .weight = expected.data(),
                        .gradient = gradient.data(),
                        .moments = {mean.data(), square.data()}});
    kByteBlocks.encode(mean.data(), blocks.data(), nullptr, mean.size(), 1);
    kByteBlocks.decode(blocks.data(), nullptr, mean.data(), mean.size());
  }
  EXPECT_EQ(rig.read(weight), expected);
  EXPECT_EQ(rig->stats().resident_bytes > 0, GetParam() == 64 * kMiB);
  const auto lease = rig->lease(moments[0], AccessMode::kRead);
  EXPECT_EQ(std::memcmp(lease->data() + 2 * 33 * kIoAlignment, &blocks[1024 * 260], 2 * 260), 0);
}

TEST(Formats, OneThatCannotWorkIsRefusedAtOnce) {
  Rig rig(kTightBytes);
  Format uneven = kByteBlocks;
  uneven.block_elements = 100;
  EXPECT_TRUE(fails_with<Error>([&] { rig->create_state(uneven, 1); }, {"byte_blocks", "2^n"}));
  EXPECT_TRUE(fails_with<Error>([] { find_format("fp4"); }, {"fp4", "bf16_master"}));
  EXPECT_THROW(rig->sum_of_squares(rig->create_state(kByteBlocks, 1)), Error);

  const auto update = [&](const Format& remainder, const Format& moment) {
    rig->defer_update({.algorithm = "Lion"}, {rig->create_weight(DType::kBFloat16, 9),
                                              rig->create_state(remainder, 9),
                                              rig->create_state(DType::kFloat32, 9),
                                              {rig->create_state(moment, 9)}});
  };
  const Format& master = find_format("bf16_master");
  update(master, kByteBlocks);
  EXPECT_TRUE(fails_with<Error>([&] { update(master, master); }, {"exp_avg in bf16_master"}));
  EXPECT_TRUE(fails_with<Error>([&] { update(find_format("fp16_master"), kByteBlocks); },
                                {"remainder in fp16_master"}));
}

TEST_P(Stored, UnwrittenChunksComeFromTheSource) {
  Rig rig(GetParam());
  const auto source = std::make_shared<RampSource>();
  const TensorRef weight = rig->create_weight(DType::kFloat32, kOddCount, source);
  EXPECT_EQ(rig.read(weight, kChunkFloats + 5, 2), ramp(2, kChunkFloats + 5));
  EXPECT_EQ(source->bytes_read, weight->chunk_bytes());
  Floats expected = ramp(kOddCount, 0);
  EXPECT_EQ(rig->sum_of_squares(weight),
            std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0, std::plus(),
                               std::multiplies<double>()));
  rig->synchronize();
  EXPECT_EQ(rig->stats().bytes_written, 0);

  rig.write(weight, {-1}, 7);
  expected[7] = -1;
  rig.many_weights();
  EXPECT_EQ(rig.read(weight), expected);
}

TEST_P(Stored, UpdatesAndSnapshotsReadThroughTheSource) {
  Rig rig(GetParam());
  const TensorRef weight =
      rig->create_weight(DType::kFloat32, kOddCount, std::make_shared<RampSource>());
  Snapshot before(rig.engine(), {weight});
  const Floats last = ramp(300, 2 * kChunkFloats);
  EXPECT_EQ(before.checksums(0).back(), checksum(std::as_bytes(std::span(last))));
  rig->defer_update({.algorithm = "SGD", .lr = 1},
                    {weight, nullptr, rig.weight(Floats(kOddCount, 1)), {}});
  EXPECT_EQ(rig.read(weight), ramp(kOddCount, -1));
  EXPECT_EQ(snapshot_values(before), ramp(kOddCount, 0));
}

TEST(Sources, AFailedReadSticksOnlyIfAnUpdateNeedsIt) {
  Rig rig(kTightBytes);
  const auto source = std::make_shared<RampSource>();
  source->broken = true;
  const TensorRef weight = rig->create_weight(DType::kFloat32, 10, source);
  EXPECT_TRUE(fails_with<StorageError>([&] { rig.read(weight); }, {"the source is gone"}));
  EXPECT_EQ(rig.read(rig.weight({1, 2})), (Floats{1, 2}));

  rig->defer_update({.algorithm = "SGD", .lr = 1},
                    {weight, nullptr, rig.weight(Floats(10, 1)), {}});
  EXPECT_TRUE(fails_with<StorageError>([&] { rig.read(weight); }, {"the source is gone"}));
  EXPECT_THROW(rig->throw_if_failed(), StorageError);
}

}  // namespace
}  // namespace overspill
