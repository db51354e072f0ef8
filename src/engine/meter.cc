#include "overspill/meter.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/clock.h"
#include "store/traffic.h"

namespace overspill {
namespace {

constexpr double kDiskBoundShare = 0.25;                          // of a step, spent waiting
constexpr std::chrono::milliseconds kShortestDiskBoundStep(250);  // below, latency is the limit
constexpr std::chrono::microseconds kShortestDrawnCompute(100);

double round_up_to_two_digits(double value) {
  const double unit = std::pow(10, std::max(0.0, std::floor(std::log10(value)) - 1));
  return std::ceil(value / unit) * unit;
}

}  // namespace

Meter::~Meter() { draw_until(step_.start ? step_.end : waited_until_); }

void Meter::write_timeline(const std::filesystem::path& file) { traffic_.timeline.open(file); }

void Meter::count_product(double flops, double rows) {
  const std::scoped_lock lock(mutex_);
  if (phase_ == Phase::kOther) enter(Phase::kForward);
  step_.end = Clock::now();
  if (!step_.start) step_.start = step_.end;
  flops_ += flops;
  step_.flops += flops;
  pass_.flops += flops;
  if (rows > 0) pass_.flops_per_token += flops / rows;
}

void Meter::expect_product(double flops, double rows) {
  const std::scoped_lock lock(mutex_);
  expected_.flops += flops;
  if (rows > 0) expected_.flops_per_token += flops / rows;
}

void Meter::begin_backward() {
  const std::scoped_lock lock(mutex_);
  if (backward_depth_++ == 0) enter(Phase::kBackward);
}

void Meter::end_backward() {
  const std::scoped_lock lock(mutex_);
  if (backward_depth_ == 0) return;
  if (--backward_depth_ > 0) return;
  const Pass expected = std::exchange(expected_, {});
  flops_ += expected.flops;
  step_.flops += expected.flops;
  pass_.flops += expected.flops;
  pass_.flops_per_token += expected.flops_per_token;
  enter(Phase::kOther);
}

void Meter::end_step() {
  const std::scoped_lock lock(mutex_);
  enter(backward_depth_ > 0 ? Phase::kBackward : Phase::kOther);
  // A second optimizer's step() belongs to the step that has just ended.
  if (step_.flops > 0 || step_.backward_passes > 0) {
    step_.end = Clock::now();
    const Clock::duration time = step_.end - step_.start.value_or(step_.end);
    // The first step applies no update, and has no order of use to read ahead by.
    const bool disk_bound = steps_ > 0 && step_.tokens > 0 && time >= kShortestDiskBoundStep &&
                            to_seconds(step_.io_wait) > kDiskBoundShare * to_seconds(time);
    disk_bound_steps_ = disk_bound ? disk_bound_steps_ + 1 : 0;
    ++steps_;
    last_step_ = step_;
    step_ = {
        .start = last_step_.end, .end = last_step_.end, .written_at_start = traffic_.bytes_written};
  }
}

void Meter::draw_gpu_wait(const std::string& cause, double seconds_ago, double seconds) {
  const auto ago = [now = Clock::now()](double time) {
    return now - std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(time));
  };
  traffic_.timeline.add(Track::kGpuWaits, cause, ago(seconds_ago), ago(seconds_ago - seconds));
}

std::string Meter::flush_timeline() { return traffic_.timeline.flush(); }

bool Meter::disk_became_the_limit() {
  const std::scoped_lock lock(mutex_);
  return disk_bound_steps_ >= 2 && !std::exchange(limit_reported_, true);
}

std::string Meter::describe_limit(double flops_per_second, uint64_t micro_batches) const {
  const std::scoped_lock lock(mutex_);
  const Step& step = last_step_;
  const double time = to_seconds(step.end - step.start.value_or(step.end));
  const double waiting = time > 0 ? std::min(to_seconds(step.io_wait) / time, 0.99) : 0;
  const auto passes = static_cast<double>(std::max<uint64_t>(step.backward_passes, 1));
  const double by_arithmetic = step.io_seconds_per_flop_per_token * flops_per_second * passes;
  const double by_waiting = step.tokens / (1 - waiting);
  const double tokens = round_up_to_two_digits(std::max({by_arithmetic, by_waiting, 1.0}));
  const double tokens_each = step.tokens / std::max(passes, static_cast<double>(micro_batches));
  return fmt::format(
      "The disk is the limit: {:.0f}% of a step is spent waiting for it. About {:.0f} tokens a "
      "step, in place of {:.0f}, would hide it{}. So would {:.0f} interleaved micro-batches of "
      "this "
      "size: see `accumulation`. More `memory` or more drives in `paths` also help.",
      100 * waiting, tokens, step.tokens, passes > 1 ? " (in as many passes)" : "",
      std::ceil(tokens / passes / std::max(tokens_each, 1.0)));
}

uint64_t Meter::written_in_last_step() const {
  const std::scoped_lock lock(mutex_);
  return step_.written_at_start - last_step_.written_at_start;
}

void Meter::count_wait(Clock::time_point start, Clock::time_point end, Clock::duration io_time) {
  const std::scoped_lock lock(mutex_);
  io_time = std::min(io_time, end - start);
  io_wait_ += io_time;
  update_wait_ += end - start - io_time;
  if (step_.start) step_.io_wait += io_time;
  if (start - waited_until_ > kShortestDrawnCompute) draw_until(start);
  waited_until_ = std::max(waited_until_, end);
}

MeterStats Meter::stats() const {
  const std::scoped_lock lock(mutex_);
  const Step& step = steps_ > 0 ? last_step_ : step_;
  const double time = to_seconds(step.end - step.start.value_or(step.end));
  return {.io_wait_seconds = to_seconds(io_wait_),
          .update_wait_seconds = to_seconds(update_wait_),
          .io_busy_seconds = to_seconds(traffic_.busy.total()),
          .flops = flops_,
          .steps = steps_,
          .tflops = time > 0 ? step.flops / time / 1e12 : 0,
          .io_wait_share = time > 0 ? std::min(to_seconds(step.io_wait) / time, 1.0) : 0,
          .tokens_per_step = step.tokens};
}

void Meter::enter(Phase phase) {
  draw_until(Clock::now());
  const Clock::duration busy = traffic_.busy.total();
  if (phase_ == Phase::kBackward) ++step_.backward_passes;
  if (pass_.flops_per_token > 0) {
    step_.io_seconds_per_flop_per_token =
        std::max(step_.io_seconds_per_flop_per_token,
                 to_seconds(busy - pass_.busy_at_start) / pass_.flops_per_token);
    if (phase_ == Phase::kBackward) step_.tokens += pass_.flops / pass_.flops_per_token;
  }
  // I/O between passes is on behalf of the next one.
  if (phase_ != Phase::kOther || steps_ == 0) pass_ = {.busy_at_start = busy};
  phase_ = phase;
}

void Meter::draw_until(Clock::time_point time) {
  constexpr std::array<const char*, 3> kPhaseNames{"other", "forward", "backward"};
  Timeline& timeline = traffic_.timeline;
  if (waited_until_ > drawn_until_) {
    timeline.add(Track::kWaits, "wait", drawn_until_, waited_until_);
  }
  if (time > waited_until_) {
    timeline.add(Track::kCompute, kPhaseNames.at(static_cast<size_t>(phase_)), waited_until_, time);
  }
  drawn_until_ = waited_until_ = std::max(time, waited_until_);
}

}  // namespace overspill
