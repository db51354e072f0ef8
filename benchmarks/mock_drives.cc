// Times the engine on mock drives, whose speed is known. Prints the seconds of each case as JSON.
#include <fmt/format.h>

#include <array>
#include <chrono>
#include <thread>

#include "engine/rig.h"
#include "support/slow_queue.h"

namespace overspill {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Case {
  size_t folders;
  double bytes_per_second;  // of each
  uint64_t layer_bytes;
  Seconds compute;  // for each layer
};

struct Timing {
  double seconds;
  double wait_seconds;
  double read_bytes;
};

// A forward pass through eight layers that are all on disk.
Timing forward_pass(const Case& setting) {
  const std::array<TempFolder, 3> folders;
  SlowDrives mock;
  EngineOptions options;
  options.memory_bytes = 4 * kMiB + 4 * setting.layer_bytes;
  options.wrap_queue = mock.wrapper();
  for (size_t i = 0; i < setting.folders; ++i) options.paths.push_back(folders.at(i).path());
  Rig rig(options);
  std::array<TensorRef, 8> layers;
  for (TensorRef& layer : layers) layer = rig.weight(ramp(setting.layer_bytes / sizeof(float), 0));
  rig->synchronize();
  for (const auto& folder : options.paths) mock.limit(folder, setting.bytes_per_second);

  const auto forward = [&] {
    for (const TensorRef& layer : layers) {
      const auto held = rig.lease(layer, AccessMode::kRead, {0, setting.layer_bytes});
      std::this_thread::sleep_for(setting.compute);
    }
  };
  constexpr int kPasses = 5;
  forward();
  forward();
  const EngineStats before = rig->stats();
  const auto start = Clock::now();
  for (int i = 0; i < kPasses; ++i) forward();
  const Seconds time = Clock::now() - start;
  const EngineStats after = rig->stats();
  return {time.count() / kPasses, (after.io_wait_seconds - before.io_wait_seconds) / kPasses,
          static_cast<double>(after.bytes_read - before.bytes_read) / kPasses};
}

void run() {
  const Timing overlap = forward_pass({1, kMiB / 0.020, kMiB, Seconds(0.020)});
  const Timing one = forward_pass({1, 100e6, 3 * kMiB, {}});
  const Timing three = forward_pass({3, 100e6, 3 * kMiB, {}});
  fmt::print(R"({{"pass_seconds": {}, "wait_seconds": {}, "one_folder": {}, "three_folders": {}}})",
             overlap.seconds, overlap.wait_seconds, one.read_bytes / one.seconds,
             three.read_bytes / three.seconds);
}

}  // namespace
}  // namespace overspill

int main() {
  try {
    overspill::run();
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    return 1;
  }
}
