#include "machine.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <thread>
#include <utility>

namespace fake_cuda {
namespace {

constexpr int kPoison = 0xFF;          // NaN in every floating-point type
constexpr size_t kLaunchQueue = 1024;  // beyond so many kernels, CUDA holds up the host

bool overlap(const std::byte* first, size_t first_bytes, const std::byte* second,
             size_t second_bytes) {
  return first < second + second_bytes && second < first + first_bytes;
}

[[noreturn]] void report_race(const std::string& what) {
  throw std::runtime_error("Race on the fake GPU: " + what);
}

}  // namespace

void Point::follow(const Point& other) {
  std::ranges::transform(counts, other.counts, counts.begin(), std::ranges::max);
  seconds = std::max(seconds, other.seconds);
}

bool Point::covers(const Point& other) const {
  return std::ranges::equal(counts, other.counts, std::greater_equal());
}

Machine& machine() {
  static auto* const only = new Machine;  // tensors are freed after static destructors
  return *only;
}

void Machine::reset(uint64_t seed) {
  synchronize_device();
  const std::scoped_lock lock(mutex_);
  panel = {.pinned_bytes = panel.pinned_bytes,
           .allocated_bytes = panel.allocated_bytes,
           .peak_allocated_bytes = panel.allocated_bytes,
           .host_seconds = panel.host_seconds};
  random_.seed(seed + 1);
  real_origin_.reset();
}

Point Machine::record(int stream) {
  const std::scoped_lock lock(mutex_);
  read_clock();
  Point event = streams_[stream];
  event.seconds = std::max(event.seconds, panel.host_seconds);
  return event;
}

void Machine::wait(int stream, const Point& event) {
  const std::scoped_lock lock(mutex_);
  streams_[stream].follow(event);
}

bool Machine::query(const Point& event) {
  const std::scoped_lock lock(mutex_);
  read_clock();
  if (event.seconds > panel.host_seconds) {
    panel.host_seconds += panel.launch_seconds / 16;  // so that polling ends
    return false;
  }
  see(event);
  return true;
}

void Machine::synchronize(const Point& event) {
  std::unique_lock lock(mutex_);
  if (!seen_.covers(event)) ++panel.host_waits;
  advance_to(event.seconds, lock);
  see(event);
}

void Machine::synchronize_device() {
  Point all;
  for (int stream = 0; stream < kStreams; ++stream) all.follow(record(stream));
  synchronize(all);
}

void Machine::launch(int stream, std::string_view name, std::span<const Access> accesses,
                     double flops) {
  std::unique_lock lock(mutex_);
  if (kernel_ends_.size() == kLaunchQueue) {
    const double oldest = kernel_ends_.front();
    kernel_ends_.pop_front();
    advance_to(oldest, lock);
  }
  double seconds = panel.flops_per_second > 0 ? flops / panel.flops_per_second : 0;
  for (const Access& each : accesses) seconds += each.size_bytes / panel.kernel_bytes_per_second;
  panel.kernel_seconds += seconds;
  enqueue(stream, seconds);
  if (panel.follows_real_time) kernel_ends_.push_back(streams_[stream].seconds);
  land(streams_[stream]);
  for (const Access& each : accesses) check(stream, name, each);
}

void Machine::upload(int stream, std::byte* target, const std::byte* host, size_t size_bytes) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<void> host_owner;
  if (const Region* region = pinned_region(host, size_bytes)) {
    host_owner = region->owner;
  } else {  // CUDA takes pageable bytes before it returns
    auto staged = std::make_shared<std::vector<std::byte>>(host, host + size_bytes);
    host = staged->data();
    host_owner = staged;
  }
  panel.uploaded_bytes += size_bytes;
  enqueue_copy(stream, size_bytes);
  auto owner = check(stream, "an upload", {target, size_bytes, true});
  copies_.push_back(
      {stream, streams_[stream].counts[stream], target, host, size_bytes, {owner, host_owner}});
}

void Machine::download(int stream, std::byte* host, const std::byte* source, size_t size_bytes) {
  std::unique_lock lock(mutex_);
  const Region* region = pinned_region(host, size_bytes);
  panel.downloaded_bytes += size_bytes;
  enqueue_copy(stream, size_bytes);
  auto owner = check(stream, "a download", {source, size_bytes, false});
  const bool is_still_read = std::ranges::any_of(copies_, [&](const Copy& copy) {
    return overlap(copy.source, copy.size_bytes, host, size_bytes);
  });
  if (!is_still_read) std::memset(host, kPoison, size_bytes);
  auto host_owner = region != nullptr ? region->owner : nullptr;
  copies_.push_back(
      {stream, streams_[stream].counts[stream], host, source, size_bytes, {owner, host_owner}});
  lock.unlock();
  if (region == nullptr) synchronize(record(stream));  // CUDA fills pageable memory at once
}

void Machine::note_result(int stream, const std::byte* begin, size_t size_bytes) {
  const std::scoped_lock lock(mutex_);
  check(stream, "a result", {begin, size_bytes, true});
}

void Machine::sleep(int stream, double seconds) {
  const std::scoped_lock lock(mutex_);
  enqueue(stream, seconds);
}

void Machine::add_block(int stream, const std::byte* begin, size_t size_bytes,
                        std::shared_ptr<void> owner) {
  const std::scoped_lock lock(mutex_);
  streams_[stream].follow(seen_);
  if (!streams_[stream].covers(std::exchange(freed_after_[stream], {})) && panel.checks_races) {
    report_race("stream " + std::to_string(stream) +
                " may reuse memory that was freed while another stream was using it.");
  }
  blocks_[begin] = {.size_bytes = size_bytes, .owner = std::move(owner), .stream = stream};
  panel.allocated_bytes += size_bytes;
  panel.peak_allocated_bytes = std::max(panel.peak_allocated_bytes, panel.allocated_bytes);
}

void Machine::record_stream(const std::byte* address, int stream) {
  const std::scoped_lock lock(mutex_);
  const auto found = find(blocks_, address);
  if (found != blocks_.end()) found->second.recorded_streams |= uint64_t{1} << stream;
}

void Machine::free_block(const std::byte* begin) {
  const std::scoped_lock lock(mutex_);
  const Region block = std::move(blocks_.extract(begin).mapped());
  panel.allocated_bytes -= block.size_bytes;
  for (const Use& use : block.uses) {
    if ((block.recorded_streams >> use.stream & 1) != 0) continue;
    uint64_t& count = freed_after_[block.stream].counts[use.stream];
    count = std::max(count, use.count);
  }
}

bool Machine::pin(const std::byte* begin, size_t size_bytes, std::shared_ptr<void> owner) {
  const std::scoped_lock lock(mutex_);
  const auto next = pinned_.lower_bound(begin);
  if (begin == nullptr || size_bytes == 0 || find(pinned_, begin) != pinned_.end() ||
      (next != pinned_.end() && next->first < begin + size_bytes)) {
    return false;
  }
  pinned_[begin] = {.size_bytes = size_bytes, .owner = std::move(owner)};
  panel.pinned_bytes += size_bytes;
  return true;
}

bool Machine::unpin(const std::byte* begin) {
  const std::scoped_lock lock(mutex_);
  const auto node = pinned_.extract(begin);
  if (node) panel.pinned_bytes -= node.mapped().size_bytes;
  return !node.empty();
}

bool Machine::is_pinned(const std::byte* address) {
  const std::scoped_lock lock(mutex_);
  return find(pinned_, address) != pinned_.end();
}

Machine::Regions::iterator Machine::find(Regions& regions, const std::byte* address) {
  auto found = regions.upper_bound(address);
  if (found == regions.begin()) return regions.end();
  --found;
  return address < found->first + found->second.size_bytes ? found : regions.end();
}

double Machine::slowness() {
  constexpr std::array kFactors{0.1, 1.0, 1.0, 3.0, 30.0};
  return panel.is_erratic ? kFactors[random_() % kFactors.size()] : 1;
}

void Machine::read_clock() {
  if (!panel.follows_real_time) return;
  using Clock = std::chrono::steady_clock;
  const std::chrono::duration<double> simulated(panel.host_seconds);
  if (!real_origin_) real_origin_ = Clock::now() - duration_cast<Clock::duration>(simulated);
  panel.host_seconds =
      std::max(simulated, std::chrono::duration<double>(Clock::now() - *real_origin_)).count();
}

void Machine::advance_to(double seconds, std::unique_lock<std::mutex>& lock) {
  read_clock();
  if (panel.follows_real_time && seconds > panel.host_seconds) {
    const std::chrono::duration<double> time(seconds - panel.host_seconds);
    lock.unlock();
    std::this_thread::sleep_for(time);
    lock.lock();
  }
  panel.host_seconds = std::max(panel.host_seconds, seconds);
}

void Machine::enqueue(int stream, double seconds) {
  read_clock();
  panel.host_seconds += panel.launch_seconds * slowness();
  Point& point = streams_[stream];
  point.follow(seen_);
  ++point.counts[stream];
  point.seconds = std::max(point.seconds, panel.host_seconds) + seconds;
}

void Machine::enqueue_copy(int stream, size_t size_bytes) {
  const double seconds = slowness() * size_bytes / panel.link_bytes_per_second;
  panel.copy_seconds += seconds;
  enqueue(stream, seconds);
}

// Returns the owner of the memory.
std::shared_ptr<void> Machine::check(int stream, std::string_view name, const Access& access) {
  const auto found = find(blocks_, access.begin);
  if (found == blocks_.end() ||
      access.begin + access.size_bytes > found->first + found->second.size_bytes) {
    throw std::runtime_error("CUDA error: illegal memory access in " + std::string(name));
  }
  const Point& now = streams_[stream];
  std::vector<Use>& uses = found->second.uses;
  for (const auto& [earlier, other, count] : uses) {
    if (panel.checks_races && now.counts[other] < count && (access.writes || earlier.writes) &&
        overlap(access.begin, access.size_bytes, earlier.begin, earlier.size_bytes)) {
      report_race(std::string(name) + " on stream " + std::to_string(stream) +
                  " does not wait for a " + (earlier.writes ? "write" : "read") + " on stream " +
                  std::to_string(other) + ".");
    }
  }
  std::erase_if(uses, [&](const Use& use) {
    const bool is_within =
        access.begin <= use.access.begin &&
        use.access.begin + use.access.size_bytes <= access.begin + access.size_bytes;
    const bool is_implied = access.writes || (use.stream == stream && !use.access.writes);
    return seen_.counts[use.stream] >= use.count || (is_within && is_implied);
  });
  uses.push_back({access, stream, now.counts[stream]});
  return found->second.owner;
}

// Null for pageable memory.
Machine::Region* Machine::pinned_region(const std::byte* host, size_t size_bytes) {
  const auto found = find(pinned_, host);
  if (found != find(pinned_, host + size_bytes - 1)) {
    throw std::runtime_error("CUDA error: invalid argument: a copy leaves its pinned region");
  }
  if (found != pinned_.end()) return &found->second;
  panel.pageable_bytes += size_bytes;
  return nullptr;
}

// The order of issue agrees with every order that events make.
void Machine::land(const Point& reached) {
  std::erase_if(copies_, [&](const Copy& copy) {
    const bool is_due = copy.count <= reached.counts[copy.stream];
    if (is_due) std::memcpy(copy.target, copy.source, copy.size_bytes);
    return is_due;
  });
}

void Machine::see(const Point& event) {
  seen_.follow(event);
  land(seen_);
}

}  // namespace fake_cuda
