// Where the time of training goes. The caller says what it computes, and the engine adds the waits.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>

namespace overspill {

struct Traffic;

struct MeterStats {
  double io_wait_seconds = 0;      // callers' time spent waiting while a drive worked
  double update_wait_seconds = 0;  // and while no drive worked
  double io_busy_seconds = 0;      // with a read or write in flight
  double flops = 0;
  uint64_t steps = 0;
  // Of the last step; before the first has ended, of all so far.
  double tflops = 0;
  double io_wait_share = 0;
  double tokens_per_step = 0;
};

// An engine owns one: see Engine::meter. Thread-safe.
class Meter {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Meter(Traffic& traffic) : traffic_(traffic) {}
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter();

  // From now on, reads, writes, updates, waits and compute are recorded in this file, for Perfetto.
  // Throws ConfigError if the file cannot be written, or holds something other than a timeline.
  void write_timeline(const std::filesystem::path& file);

  // A product of a weight with `rows` rows (tokens) of input. Outside a backward pass, the first
  // begins a forward pass. Of interleaved micro-batches, all but the first give 0 rows.
  void count_product(double flops, double rows);
  // A product of the backward pass that is running, or else of the next, which nobody will report.
  void expect_product(double flops, double rows);
  void begin_backward();  // these two may nest
  void end_backward();
  void end_step();

  // Shows in the timeline that a GPU had no work. `cause` is one word.
  void draw_gpu_wait(const std::string& cause, double seconds_ago, double seconds);

  // Returns a line for the user if the timeline has had to stop, else an empty string.
  std::string flush_timeline();

  // True once in the meter's life, when two steps in a row have mostly waited for the drives.
  bool disk_became_the_limit();
  // A line for the user, with the tokens per step that would hide the drives at this speed of
  // arithmetic. The last step had `micro_batches`, or else one for each backward pass.
  [[nodiscard]] std::string describe_limit(double flops_per_second,
                                           uint64_t micro_batches = 1) const;

  [[nodiscard]] uint64_t written_in_last_step() const;

  // `io_time` is the part of the wait during which a drive worked.
  void count_wait(Clock::time_point start, Clock::time_point end, Clock::duration io_time);

  [[nodiscard]] MeterStats stats() const;

 private:
  enum class Phase : uint8_t { kOther, kForward, kBackward };

  struct Pass {
    Clock::duration busy_at_start{};
    double flops = 0;
    double flops_per_token = 0;
  };
  struct Step {
    std::optional<Clock::time_point> start;
    Clock::time_point end;
    Clock::duration io_wait{};
    double flops = 0;
    double tokens = 0;
    uint64_t backward_passes = 0;
    uint64_t written_at_start = 0;
    // Of the pass that has the least arithmetic to set against its I/O.
    double io_seconds_per_flop_per_token = 0;
  };

  void enter(Phase phase);
  void draw_until(Clock::time_point time);

  Traffic& traffic_;
  mutable std::mutex mutex_;  // guards all below
  Phase phase_ = Phase::kOther;
  uint64_t backward_depth_ = 0;
  Pass pass_;
  Pass expected_;
  Step step_;
  Step last_step_;
  uint64_t steps_ = 0;
  uint64_t disk_bound_steps_ = 0;  // in a row
  bool limit_reported_ = false;
  double flops_ = 0;
  Clock::duration io_wait_{};
  Clock::duration update_wait_{};

  // The timeline has all before drawn_until_. From there the caller waited until waited_until_.
  Clock::time_point drawn_until_ = Clock::now();
  Clock::time_point waited_until_ = drawn_until_;
};

}  // namespace overspill
