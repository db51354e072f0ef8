#include <gtest/gtest.h>

#include <atomic>

#include "engine/rig.h"
#include "overspill/error.h"

namespace overspill {
namespace {

TEST(IoTuning, ShapesEveryRequestAndChangesNoValue) {
  const TempFolder folder;
  std::atomic<size_t> queues = 0;
  std::atomic<size_t> full_requests = 0;
  EngineOptions options;
  options.memory_bytes = 16 * kMiB;
  options.paths = {folder.path()};
  options.io_tuning = {12 * kKiB, 3, 5};
  options.wrap_queue = [&](std::unique_ptr<IoQueue> real) {
    ++queues;
    EXPECT_EQ(real->depth(), 3);
    return std::make_unique<FaultyQueue>(std::move(real), [&](const IoRequest& request) {
      EXPECT_LE(request.size_bytes, 12 * kKiB);
      full_requests += request.size_bytes == 12 * kKiB ? 1 : 0;
      return Fault{};
    });
  };
  Rig rig(options);
  EXPECT_EQ(queues, 5);

  constexpr size_t kCount = 500'001;
  std::vector<TensorRef> tensors;
  for (int i = 0; i < 10; ++i) {
    rig.write(tensors.emplace_back(rig->create_weight(DType::kFloat32, kCount)), ramp(kCount, i));
  }
  for (int i = 0; i < 10; ++i) EXPECT_EQ(rig.read(tensors[i], 0, kCount), ramp(kCount, i));
  EXPECT_GT(full_requests, 1000);

  options.io_tuning.block_bytes = 1000;
  EXPECT_THROW(Engine{options}, ConfigError);
}

}  // namespace
}  // namespace overspill
