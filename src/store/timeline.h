// A file of events in Chrome's trace format, which Perfetto opens.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "base/clock.h"
#include "io/descriptor.h"
#include "overspill/size.h"

namespace overspill {

enum class Track : uint8_t { kCompute, kWaits, kReads, kUpdates, kWrites, kGpuWaits };

// Each track is a group with a row for each thread. The file is valid JSON after every flush, so a
// killed run leaves one that opens. Thread-safe.
class Timeline {
 public:
  explicit Timeline(uint64_t most_bytes = 256 * kMiB) : most_bytes_(most_bytes) {}
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline() { write_pending(); }

  // Ends the present file, unless `path` names it. Throws ConfigError if the file cannot be
  // written, or holds something other than a timeline.
  void open(const std::filesystem::path& path);

  // `name` needs no escaping. Does nothing unless a file is open.
  void add(Track track, std::string_view name, Clock::time_point start, Clock::time_point end,
           uint64_t size_bytes = 0);

  // A file that is full or fails is closed, and the run goes on. Returns a line for the user
  // once after that, and otherwise an empty string.
  std::string flush();

 private:
  int row_of(Track track);
  void write_pending();
  void stop(std::string_view reason);

  const uint64_t most_bytes_;
  std::atomic<bool> open_ = false;
  std::mutex mutex_;  // guards all below
  std::filesystem::path path_;
  Descriptor descriptor_;
  uint64_t written_bytes_ = 0;  // without the closing bracket
  Clock::time_point origin_;
  std::string pending_;
  std::string problem_;
  std::map<std::pair<Track, pid_t>, int> rows_;
};

}  // namespace overspill
