#include "store/timeline.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <iterator>
#include <system_error>

#include "io/failure.h"
#include "overspill/error.h"

namespace overspill {
namespace {

constexpr std::string_view kClosing = "\n]}\n";
constexpr std::array<std::string_view, 6> kTrackNames{"compute", "waits",  "reads",
                                                      "updates", "writes", "GPU waits"};
constexpr size_t kMostPendingBytes = 256 * kKiB;

int group_of(Track track) { return static_cast<int>(track) + 1; }

// The first lines of the file, which also tell a timeline from another tool's trace.
std::string opening() {
  std::string text = R"({"traceEvents":[)";
  for (size_t i = 0; i < kTrackNames.size(); ++i) {
    fmt::format_to(std::back_inserter(text),
                   R"({}{{"ph":"M","name":"process_name","pid":{},"args":{{"name":"{}"}}}})",
                   i == 0 ? "\n" : ",\n", i + 1, kTrackNames.at(i));
  }
  return text;
}

[[noreturn]] void refuse(const std::filesystem::path& path, std::string_view cause) {
  throw ConfigError(
      fmt::format("Cannot write the timeline to {}: {}. Name another file.", path.string(), cause));
}

Descriptor create(const std::filesystem::path& path) {
  std::error_code reported_by_open;
  if (const auto status = std::filesystem::status(path, reported_by_open); exists(status)) {
    if (!is_regular_file(status)) refuse(path, "it is not a regular file");
    std::string start(opening().size(), '\0');
    std::ifstream file(path);
    file.read(start.data(), std::ssize(start));
    if (file.gcount() > 0 && start != opening()) refuse(path, "it holds something else");
    // Another engine may still be writing to the old file.
    remove(canonical(path, reported_by_open), reported_by_open);
  }
  Descriptor descriptor = open_descriptor(path, O_WRONLY | O_CREAT | O_TRUNC, 0666);
  if (!descriptor.valid()) refuse(path, describe_errno(errno));
  return descriptor;
}

// Returns 0 or an errno.
int write_at(const Descriptor& file, std::string_view text, uint64_t offset_bytes) {
  while (!text.empty()) {
    const ssize_t moved = uninterrupted([&] {
      return pwrite(file.get(), text.data(), text.size(), static_cast<off_t>(offset_bytes));
    });
    if (moved <= 0) return moved == 0 ? EIO : errno;
    text.remove_prefix(moved);
    offset_bytes += moved;
  }
  return 0;
}

}  // namespace

void Timeline::open(const std::filesystem::path& path) {
  const std::scoped_lock lock(mutex_);
  if (open_ && path == path_) return;
  write_pending();
  descriptor_ = create(path);
  path_ = path;
  written_bytes_ = 0;
  origin_ = Clock::now();
  rows_.clear();
  pending_ = opening();
  open_ = true;
  write_pending();
}

void Timeline::add(Track track, std::string_view name, Clock::time_point start,
                   Clock::time_point end, uint64_t size_bytes) {
  if (!open_) return;
  const std::scoped_lock lock(mutex_);
  if (!open_ || end < origin_) return;
  // Whole microseconds, so that rounding cannot make neighbours overlap.
  const auto microseconds = [this](Clock::time_point time) {
    return std::chrono::floor<std::chrono::microseconds>(std::max(time, origin_) - origin_).count();
  };
  const int row = row_of(track);
  fmt::format_to(std::back_inserter(pending_),
                 ",\n"
                 R"({{"ph":"X","name":"{}","pid":{},"tid":{},"ts":{},"dur":{}{}}})",
                 name, group_of(track), row, microseconds(start),
                 microseconds(end) - microseconds(start),
                 size_bytes == 0 ? "" : fmt::format(R"(,"args":{{"bytes":{}}})", size_bytes));
  if (pending_.size() > kMostPendingBytes) write_pending();
}

std::string Timeline::flush() {
  const std::scoped_lock lock(mutex_);
  write_pending();
  return std::exchange(problem_, {});
}

// Perfetto wants a thread's number to be unique over all groups.
int Timeline::row_of(Track track) {
  const auto next = static_cast<int>(kTrackNames.size() + 1 + rows_.size());
  const auto [found, added] = rows_.emplace(std::pair(track, syscall(SYS_gettid)), next);
  if (added) {
    fmt::format_to(std::back_inserter(pending_),
                   ",\n"
                   R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})",
                   group_of(track), next, kTrackNames.at(static_cast<size_t>(track)));
  }
  return found->second;
}

void Timeline::write_pending() {
  if (!open_ || pending_.empty()) return;
  const size_t size_bytes = pending_.size();
  if (!within_file_size_limit(written_bytes_ + size_bytes + kClosing.size())) {
    return stop(describe_errno(EFBIG));
  }
  if (const int error = write_at(descriptor_, pending_.append(kClosing), written_bytes_)) {
    if (ftruncate(descriptor_.get(), static_cast<off_t>(written_bytes_ + kClosing.size())) == 0) {
      write_at(descriptor_, kClosing, written_bytes_);
    }
    return stop(describe_errno(error));
  }
  written_bytes_ += size_bytes;
  pending_.clear();
  if (written_bytes_ >= most_bytes_) stop("it has reached " + format_size(most_bytes_));
}

void Timeline::stop(std::string_view reason) {
  open_ = false;
  descriptor_ = Descriptor();
  problem_ = fmt::format("The timeline in {} ends here: {}.", path_.string(), reason);
}

}  // namespace overspill
