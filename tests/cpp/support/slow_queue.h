#pragma once

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "overspill/io_queue.h"

namespace overspill {

// Mock drives, one for each folder. Each serves one request at a time, at its own rate.
class SlowDrives {
 public:
  using Clock = std::chrono::steady_clock;

  void limit(const std::filesystem::path& folder, double bytes_per_second) {
    const std::scoped_lock lock(mutex_);
    drives_[canonical(folder)].bytes_per_second = bytes_per_second;
  }

  uint64_t moved_bytes(const std::filesystem::path& folder) {
    const std::scoped_lock lock(mutex_);
    return drives_[canonical(folder)].moved_bytes;
  }

  // When the request will be complete.
  Clock::time_point book(const IoRequest& request) {
    const auto file =
        std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(request.descriptor));
    const std::scoped_lock lock(mutex_);
    Drive& drive = drives_[file.parent_path()];
    const std::chrono::duration<double> time(request.size_bytes / drive.bytes_per_second);
    drive.moved_bytes += request.size_bytes;
    drive.free_at = std::max(drive.free_at, Clock::now()) + duration_cast<Clock::duration>(time);
    return drive.free_at;
  }

  // This object must outlive the queues.
  QueueWrapper wrapper();

 private:
  struct Drive {
    double bytes_per_second = 1e18;
    uint64_t moved_bytes = 0;
    Clock::time_point free_at;
  };

  std::mutex mutex_;
  std::map<std::filesystem::path, Drive> drives_;
};

// Passes requests to a real queue, and holds each completion back until its mock drive is done.
class SlowQueue final : public IoQueue {
 public:
  SlowQueue(std::unique_ptr<IoQueue> real, SlowDrives& drives)
      : real_(std::move(real)), drives_(drives) {}

  [[nodiscard]] size_t depth() const override { return real_->depth(); }

  void submit(std::span<const IoRequest> requests) override {
    for (const IoRequest& request : requests) due_[request.tag] = drives_.book(request);
    real_->submit(requests);
  }

  void wait(std::vector<IoCompletion>& completions) override {
    const size_t first = completions.size();
    real_->wait(completions);
    for (const IoCompletion& completion : std::span(completions).subspan(first)) {
      std::this_thread::sleep_until(due_.extract(completion.tag).mapped());
    }
  }

 private:
  std::unique_ptr<IoQueue> real_;
  SlowDrives& drives_;
  std::map<uint64_t, SlowDrives::Clock::time_point> due_;
};

inline QueueWrapper SlowDrives::wrapper() {
  return [this](std::unique_ptr<IoQueue> real) {
    return std::make_unique<SlowQueue>(std::move(real), *this);
  };
}

}  // namespace overspill
