#include "overspill/tuner.h"

#include <gtest/gtest.h>

#include <atomic>
#include <random>

#include "support/faulty_queue.h"
#include "support/temp_folder.h"

namespace overspill {
namespace {

const std::vector kAllBackends{IoBackend::kUring, IoBackend::kAio, IoBackend::kThreads};

// The search, on a drive whose speed is `speed_of` a row, give or take 10%.
template <typename Speed>
TunerResult search_with_noise(unsigned seed, const Speed& speed_of) {
  std::mt19937 random(seed);
  std::uniform_real_distribution noise(0.9, 1.1);
  return search_settings(kAllBackends, Seconds(1000), [&](TunerRow& row, Seconds /*time*/) {
    row.reads.push_back(2 * speed_of(row) * noise(random));
    row.updates.push_back(speed_of(row) * noise(random));
  });
}

TEST(Tuner, FindsTheBestOfEverySetting) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    const TunerResult result = search_with_noise(seed, [](const TunerRow& row) {
      const bool shape = row.tuning.block_bytes == 128 * kKiB && row.tuning.depth == 16;
      return (row.io == IoBackend::kAio ? 1.5 : 1) * (row.tuning.threads == 8 ? 1.5 : 1) *
             (shape ? 1.5 : 1);
    });
    const TunerRow& best = result.rows.at(result.best);
    EXPECT_EQ(best.io, IoBackend::kAio) << "seed " << seed;
    EXPECT_EQ(best.tuning, (IoTuning{128 * kKiB, 16, 8})) << "seed " << seed;
  }
}

TEST(Tuner, SeldomTakesNoiseForAGain) {
  int departures = 0;
  for (unsigned seed = 0; seed < 200; ++seed) {
    departures += search_with_noise(seed, [](const TunerRow&) { return 1.0; }).best != 0 ? 1 : 0;
  }
  EXPECT_LT(departures, 50);  // the fastest row would be another nine times in ten
}

TEST(Tuner, OutOfTimeItKeepsTheDefaultsAndSaysSo) {
  const TunerResult result = search_settings(kAllBackends, Seconds(-1), [](TunerRow& row, Seconds) {
    row.reads.push_back(1);
    row.updates.push_back(1);
  });
  ASSERT_EQ(result.rows.size(), 1);
  EXPECT_EQ(result.best, 0);
  EXPECT_FALSE(result.complete);
  EXPECT_NE(result.notes.at(0).find("time ran out"), std::string::npos);
}

DriveTrialOptions hooked_trial(const TempFolder& folder, const FaultyQueue::Hook& hook) {
  DriveTrialOptions options;
  options.paths = {folder.path()};
  options.most_bytes = 8 * kMiB;
  options.tuning.threads = 2;
  options.wrap_queue = [hook](std::unique_ptr<IoQueue> real) {
    return std::make_unique<FaultyQueue>(std::move(real), hook);
  };
  return options;
}

TEST(DriveTrial, MakesTheRequestsOfItsTuningAndCountsWhatItWrites) {
  const TempFolder folder;
  std::atomic<uint64_t> request_bytes = 512 * kKiB;
  std::atomic<uint64_t> written_bytes = 0;
  DriveTrial trial(hooked_trial(folder, [&](const IoRequest& request) {
    EXPECT_EQ(request.size_bytes, request_bytes);
    if (request.direction == Direction::kWrite) written_bytes += request.size_bytes;
    return Fault{};
  }));
  request_bytes = 64 * kKiB;
  trial.use(IoBackend::kThreads, {64 * kKiB, 4, 3});
  EXPECT_GT(trial.bytes_per_second(DriveWork::kReads, Seconds(0)), 0);
  EXPECT_EQ(written_bytes, 8 * kMiB);
  EXPECT_GT(trial.bytes_per_second(DriveWork::kUpdates, Seconds(0.02)), 0);
  EXPECT_GT(written_bytes, 8 * kMiB);
  EXPECT_EQ(trial.written_bytes(), written_bytes);
  EXPECT_TRUE(is_empty(folder.path()));
}

TEST(DriveTrial, ASlowDriveGetsLessDataAndIsReadOnlyWhereItWasWritten) {
  const TempFolder folder;
  DriveTrialOptions options = hooked_trial(folder, [](const IoRequest&) { return Fault{}; });
  options.most_fill_time = Seconds(0);
  DriveTrial trial(options);
  EXPECT_EQ(trial.size_bytes(), 4 * kMiB);
  EXPECT_GT(trial.bytes_per_second(DriveWork::kUpdates, Seconds(0.02)), 0);
}

}  // namespace
}  // namespace overspill
