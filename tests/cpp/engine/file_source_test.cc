// Weights that are read in place from files.
#include "overspill/file_source.h"

#include <gtest/gtest.h>

#include <fstream>
#include <random>

#include "engine/rig.h"
#include "overspill/error.h"
#include "support/errors.h"

namespace overspill {
namespace {

std::string write_noise(const std::filesystem::path& path, size_t size_bytes) {
  std::mt19937 random(size_bytes);
  std::string bytes(size_bytes, 0);
  std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
  std::ofstream(path, std::ios::binary) << bytes;
  return bytes;
}

TensorRef weight_of(Rig& rig, std::vector<FileRun> runs) {
  const auto source = std::make_shared<FileSource>(std::move(runs));
  return rig->create_weight(DType::kByte, source->size_bytes(), source);
}

std::string bytes_in(Rig& rig, const TensorRef& tensor) {
  const auto lease = rig->lease(tensor, AccessMode::kRead);
  return {reinterpret_cast<const char*>(lease->data()), lease->size_bytes()};
}

TEST(FileSource, RunsMayBeginAndEndAnywhere) {
  Rig rig(kTightBytes);
  const std::string bytes = write_noise(rig.folder() / "model", 700'001);
  const auto file = std::make_shared<SourceFile>(rig.folder() / "model");
  std::mt19937 random(bytes.size());
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<FileRun> runs;
    std::string expected;
    for (int i = 0; i < 4; ++i) {
      const uint64_t size_bytes = random() % (uint64_t{2} << random() % 18);
      const uint64_t last = bytes.size() - size_bytes;
      const uint64_t offset_bytes = random() % 4 == 0 ? last : random() % last;
      runs.push_back({file, offset_bytes, size_bytes});
      expected += bytes.substr(offset_bytes, size_bytes);
    }
    ASSERT_TRUE(bytes_in(rig, weight_of(rig, runs)) == expected) << trial;
  }
  EXPECT_EQ(rig->stats().disk_bytes, 0);
}

TEST(FileSource, AWeightTakesDiskSpaceAtItsFirstWrite) {
  Rig rig(kTightBytes);
  std::string bytes = write_noise(rig.folder() / "model", kMiB);
  const auto file = std::make_shared<SourceFile>(rig.folder() / "model");
  const TensorRef weight = weight_of(rig, {{file, 0, kMiB}});
  rig->expect(kMiB, 0);
  EXPECT_EQ(rig->stats().disk_bytes, 0);
  rig.write(weight, {0}, 1);
  EXPECT_GE(rig->stats().disk_bytes, kMiB);
  rig.many_weights();
  EXPECT_TRUE(bytes_in(rig, weight) == bytes.replace(4, 4, 4, 0));
  EXPECT_NO_THROW(file->require_unchanged());
}

TEST(FileSource, ARunPastTheEndAndAFileCutShortAreNamed) {
  Rig rig(kTightBytes);
  write_noise(rig.folder() / "model", 9000);
  const auto file = std::make_shared<SourceFile>(rig.folder() / "model");
  EXPECT_TRUE(fails_with<StorageError>([&] { weight_of(rig, {{file, 8999, 2}}); }, {"too short"}));
  const TensorRef weight = weight_of(rig, {{file, 1, 8999}});
  std::filesystem::resize_file(rig.folder() / "model", 5000);
  EXPECT_TRUE(fails_with<StorageError>([&] { bytes_in(rig, weight); }, {"model has been changed"}));
}

}  // namespace
}  // namespace overspill
