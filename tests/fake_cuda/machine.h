// The streams and memory of a GPU that is not there. Nothing here knows PyTorch.
//
// A kernel runs when it is launched. A copy between host and device happens only once a kernel or
// the host has waited for it. Every access to device memory is checked against those of the other
// streams, with vector clocks. Time is simulated, and decides only what a query answers,
// unless the panel has it follow real time.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace fake_cuda {

constexpr int kPooledStreams = 32;  // handed out in turn, as PyTorch's are; 0 is the default stream
constexpr int kCollectiveStream = kPooledStreams + 1;
constexpr int kStreams = kCollectiveStream + 1;

// Python reads and sets these, so site/fake_cuda/native.py repeats their order.
struct Panel {
  int64_t uploaded_bytes = 0;
  int64_t downloaded_bytes = 0;
  int64_t pageable_bytes = 0;  // of both kinds of copy
  int64_t host_waits = 0;      // for work that the host had not yet seen end
  int64_t pinned_bytes = 0;
  int64_t allocated_bytes = 0;
  int64_t peak_allocated_bytes = 0;
  double kernel_seconds = 0;
  double copy_seconds = 0;
  double host_seconds = 0;

  double launch_seconds = 20e-6;
  double kernel_bytes_per_second = 1e9;
  double link_bytes_per_second = 1e9;
  double flops_per_second = 0;    // of matrix products; 0 counts only their bytes
  int64_t follows_real_time = 0;  // the host's clock is the real one, and its waits sleep
  int64_t total_bytes = int64_t{8} << 30;
  int64_t is_erratic = 1;  // each launch and copy takes from 0.1 to 30 times its share
  int64_t checks_races = 1;
  int64_t warns_of_waits = 0;  // torch.cuda.set_sync_debug_mode
};

// How far each stream has surely come, and when. An event is one of these.
struct Point {
  std::array<uint64_t, kStreams> counts{};
  double seconds = 0;

  void follow(const Point& other);
  [[nodiscard]] bool covers(const Point& other) const;
};

struct Access {
  const std::byte* begin;
  size_t size_bytes;
  bool writes;
};

class Machine {
 public:
  Panel panel;

  // Ends all work, forgets errors and counts, and restores the panel's settings.
  void reset(uint64_t seed);

  [[nodiscard]] Point record(int stream);
  void wait(int stream, const Point& event);
  [[nodiscard]] bool query(const Point& event);
  void synchronize(const Point& event);
  void synchronize_device();

  // Call it just before the kernel runs. These throw if another stream races with the work.
  void launch(int stream, std::string_view name, std::span<const Access> accesses,
              double flops = 0);
  void upload(int stream, std::byte* target, const std::byte* host, size_t size_bytes);
  void download(int stream, std::byte* host, const std::byte* source, size_t size_bytes);
  void note_result(int stream, const std::byte* begin, size_t size_bytes);  // of the last kernel
  void sleep(int stream, double seconds);

  // As in PyTorch's allocator, freed memory may be reused at once by the stream that allocated it,
  // unless the other streams that use it have been recorded. `owner` lives until the last copy.
  void add_block(int stream, const std::byte* begin, size_t size_bytes,
                 std::shared_ptr<void> owner);
  void record_stream(const std::byte* address, int stream);
  void free_block(const std::byte* begin);

  // A copy keeps `owner` alive, if there is one. False if the range is empty or already pinned.
  bool pin(const std::byte* begin, size_t size_bytes, std::shared_ptr<void> owner);
  bool unpin(const std::byte* begin);
  [[nodiscard]] bool is_pinned(const std::byte* address);

 private:
  struct Use {
    Access access;
    int stream;
    uint64_t count;
  };
  struct Region {
    size_t size_bytes = 0;
    std::shared_ptr<void> owner;
    int stream = 0;
    uint64_t recorded_streams = 0;
    std::vector<Use> uses;
  };
  struct Copy {
    int stream;
    uint64_t count;
    std::byte* target;
    const std::byte* source;
    size_t size_bytes;
    std::array<std::shared_ptr<void>, 2> owners;
  };
  using Regions = std::map<const std::byte*, Region>;

  static Regions::iterator find(Regions& regions, const std::byte* address);
  double slowness();
  void read_clock();
  void advance_to(double seconds, std::unique_lock<std::mutex>& lock);
  void enqueue(int stream, double seconds);
  void enqueue_copy(int stream, size_t size_bytes);
  std::shared_ptr<void> check(int stream, std::string_view name, const Access& access);
  Region* pinned_region(const std::byte* host, size_t size_bytes);
  void land(const Point& reached);
  void see(const Point& event);

  std::mutex mutex_;
  std::array<Point, kStreams> streams_;
  Point seen_;  // by the host
  std::deque<Copy> copies_;
  Regions blocks_;
  Regions pinned_;
  std::array<Point, kStreams> freed_after_;  // what each stream must follow before it allocates
  std::minstd_rand random_;
  std::optional<std::chrono::steady_clock::time_point> real_origin_;  // of `host_seconds`
  std::deque<double> kernel_ends_;  // of the last launches, in real time
};

Machine& machine();

}  // namespace fake_cuda
