#include "overspill/plan.h"

#include <algorithm>
#include <cmath>

#include "advice/gpu_places.h"
#include "advice/shards.h"
#include "advice/traffic_model.h"
#include "overspill/error.h"

namespace overspill {
namespace {

// The first micro-step that finds a carry is like all later ones.
constexpr uint64_t kMostModelledMicroSteps = kPlainMicroSteps + 2;
// Step 0 applies no update, and step 1 reads no optimizer state.
constexpr size_t kSteadyStep = 2;
constexpr double kSecondsInDay = 86400;
constexpr double kUpdateBytesPerWritten = 7.0 / 3;  // Adam reads four arrays and writes three

void check_job(const PlannedJob& job) {
  const auto known = [&](const PlannedUse& use) { return use.weight < job.weights.size(); };
  if (job.ranks == 0 || job.local_ranks == 0 || job.accumulation == 0 ||
      !std::ranges::all_of(job.uses, known) ||
      std::ranges::count(job.weights, 0U, &PlannedWeight::count) > 0) {
    throw ConfigError("A plan needs ranks, micro-steps, and uses of weights that have elements.");
  }
}

// For the store, micro-batches that share a pass are one micro-batch with all their tokens.
PlannedJob by_passes(PlannedJob job) {
  if (!job.is_interleaved) return job;
  const uint64_t passes = divide_up(job.accumulation, kMostInterleaved);
  job.tokens = job.tokens * job.accumulation / passes;
  job.stashed_bytes = job.stashed_bytes * job.accumulation / passes;
  job.accumulation = passes;
  return job;
}

void add_traffic(PassTraffic& sum, const PassTraffic& pass, double times) {
  sum.read_bytes += times * pass.read_bytes;
  sum.written_bytes += times * pass.written_bytes;
  sum.sent_bytes += times * pass.sent_bytes;
  sum.uploaded_bytes += times * pass.uploaded_bytes;
  sum.downloaded_bytes += times * pass.downloaded_bytes;
  sum.updated_bytes += times * pass.updated_bytes;
}

double seconds_for(double bytes, double bytes_per_second) {
  return bytes > 0 ? bytes / bytes_per_second : 0;
}

// The passes do not overlap each other. Within one, the drives work beside the arithmetic.
class PassTimer {
 public:
  PassTimer(const PlannedJob& job, const PlannedSpeeds& speeds)
      : job_(job), speeds_(speeds), ranks_(static_cast<double>(job.local_ranks)) {}

  void add(const PassTraffic& pass, double arithmetic, double python, double seconds_per_token,
           double times) {
    if (times == 0) return;
    const double moved_bytes = ranks_ * (pass.read_bytes + pass.written_bytes);
    const double mixed_bytes =
        std::min(moved_bytes, ranks_ * pass.written_bytes * kUpdateBytesPerWritten);
    const double disk = seconds_for(mixed_bytes, speeds_.update_bytes_per_second) +
                        seconds_for(moved_bytes - mixed_bytes, speeds_.read_bytes_per_second);
    const double network = seconds_for(ranks_ * pass.sent_bytes, speeds_.network_bytes_per_second);
    const double updates =
        seconds_for(ranks_ * pass.updated_bytes, speeds_.memory_bytes_per_second);
    if (job_.on_gpu) {
      plan_.link_seconds += times * link_seconds(pass);
      plan_.host_seconds += times * std::max(python, updates);
      plan_.gpu_seconds += times * arithmetic;
    }
    plan_.step_seconds +=
        times * (job_.on_gpu
                     ? std::max({disk, network, updates, arithmetic, python, link_seconds(pass)})
                     : sharing_cores(disk, arithmetic + updates + network));
    plan_.disk_seconds += times * disk;
    plan_.network_seconds += times * network;
    plan_.compute_seconds +=
        times * (job_.on_gpu ? std::max(arithmetic, updates) : arithmetic + updates);
    if (disk > 0) hiding_tokens_ = std::max(hiding_tokens_, disk / seconds_per_token);
  }

  TimePlan finish(const StorePlan& store) {
    const PassTraffic& step = store.step;
    const double updates = seconds_for(static_cast<double>(store.gpu_update_bytes),
                                       speeds_.gpu_update_bytes_per_second);
    for (double* sum : {&plan_.step_seconds, &plan_.compute_seconds, &plan_.gpu_seconds})
      *sum += updates;
    plan_.tokens_to_hide_disk = static_cast<uint64_t>(std::ceil(hiding_tokens_)) *
                                by_passes(job_).accumulation * job_.ranks;
    plan_.micro_batches_to_hide_disk =
        static_cast<uint64_t>(std::ceil(hiding_tokens_ / static_cast<double>(job_.tokens)));
    plan_.written_bytes_per_day = ranks_ * step.written_bytes * kSecondsInDay / plan_.step_seconds;
    return plan_;
  }

 private:
  [[nodiscard]] double link_seconds(const PassTraffic& pass) const {
    return seconds_for(std::max(pass.uploaded_bytes, pass.downloaded_bytes),
                       speeds_.link_bytes_per_second);
  }

  // The disk and the arithmetic slow each other until one of them is done.
  [[nodiscard]] double sharing_cores(double disk, double compute) const {
    const double disk_pace = speeds_.disk_pace_beside_compute;
    const double compute_pace = speeds_.compute_pace_beside_disk;
    const double together = std::min(disk / disk_pace, compute / compute_pace);
    return together + std::max(disk - together * disk_pace, compute - together * compute_pace);
  }

  const PlannedJob& job_;
  const PlannedSpeeds& speeds_;
  double ranks_;
  double hiding_tokens_ = 0;  // in a pass
  TimePlan plan_;
};

StorePlan plan_passes(const PlannedJob& job, const Footprint& footprint, bool with_traffic) {
  const Demand demand = demand_of(job);
  const Layout layout = divide_budget(job.memory_bytes / job.local_ranks, demand, footprint);
  StorePlan plan;
  plan.capacity = {layout.window_bytes, layout.resident_bytes,
                   spare_bytes_beside(footprint.total_bytes, layout, demand.largest_tensor_bytes)};
  const uint64_t stashed_bytes =
      job.stashed_bytes -
      std::min(job.stashed_bytes, job.is_interleaved ? plan.capacity.spare_bytes : 0);
  plan.stash_bytes = stashed_bytes * job.local_ranks;
  plan.state_bytes = footprint.total_bytes * job.local_ranks;
  uint64_t borrowed_bytes = 0;
  for (const PlannedWeight& weight : job.weights) {
    if (weight.is_in_place) borrowed_bytes += stored_shard(job, weight).weight_bytes;
  }
  plan.disk_bytes =
      (disk_bytes_for(footprint.total_bytes, layout, demand.largest_tensor_bytes, borrowed_bytes) +
       stashed_bytes) *
      job.local_ranks;

  const GpuPlaces places = gpu_places_of(job);
  plan.gpu_bytes = places.resident_bytes;
  plan.gpu_update_bytes = places.gpu_update_bytes;
  plan.host_update_bytes = places.host_update_bytes;
  if (!with_traffic) return plan;

  const size_t micro_steps = std::min(job.accumulation, kMostModelledMicroSteps);
  std::vector<Request> requests = requests_of(job, micro_steps);
  if (job.on_gpu) {
    requests = cache_misses(job, {job.device_window_bytes, job.device_resident_bytes}, micro_steps,
                            requests);
  } else if (job.ranks > 1) {
    requests = cache_misses(job, {.window_bytes = layout.cache_bytes}, micro_steps, requests);
  }
  const std::vector<PassTraffic> passes = traffic_of(job, layout, requests);
  const auto micro_step = [&](size_t index) {
    const size_t at = 2 * (kSteadyStep * micro_steps + index);
    MicroStep traffic{passes[at], passes[at + 1]};
    traffic.forward.written_bytes += static_cast<double>(stashed_bytes);
    if (job.on_gpu) {
      traffic.forward.downloaded_bytes += static_cast<double>(job.stashed_bytes);
      traffic.backward.uploaded_bytes += static_cast<double>(job.stashed_bytes);
    }
    // The newest are still in the window when the backward pass begins.
    const uint64_t fresh_bytes = std::min(stashed_bytes, layout.window_bytes / 4);
    traffic.backward.read_bytes += static_cast<double>(stashed_bytes - fresh_bytes);
    return traffic;
  };
  plan.first = micro_step(0);
  const auto further = static_cast<double>(job.accumulation - 1);
  for (size_t i = 1; i < micro_steps; ++i) {
    const auto alike = static_cast<double>(i + 1 < micro_steps ? 1 : job.accumulation - i);
    const MicroStep traffic = micro_step(i);
    add_traffic(plan.further.forward, traffic.forward, alike / further);
    add_traffic(plan.further.backward, traffic.backward, alike / further);
  }
  for (const auto& [traffic, times] :
       {std::pair(plan.first, 1.0), std::pair(plan.further, further)}) {
    add_traffic(plan.step, traffic.forward, times);
    add_traffic(plan.step, traffic.backward, times);
  }
  return plan;
}

}  // namespace

uint64_t least_memory_bytes(const PlannedJob& job) {
  check_job(job);
  return minimum_budget(demand_of(job)) * job.local_ranks;
}

uint64_t memory_bytes_to_hold_all(const PlannedJob& job) {
  check_job(job);
  const Demand demand = demand_of(job);
  const Footprint footprint = footprint_of(job);
  uint64_t budget_bytes = round_up(minimum_budget(demand) + footprint.total_bytes, kMiB);
  while (divide_budget(budget_bytes, demand, footprint).resident_bytes < footprint.total_bytes) {
    budget_bytes += round_up(budget_bytes / 200, kMiB);
  }
  return budget_bytes * job.local_ranks;
}

StorePlan plan_store(const PlannedJob& job, bool with_traffic) {
  check_job(job);
  // The carries' room is reserved in any order of the micro-batches.
  return plan_passes(by_passes(job), footprint_of(job), with_traffic);
}

TimePlan plan_time(const PlannedJob& job, const StorePlan& store, const PlannedSpeeds& speeds) {
  PassTimer timer(job, speeds);
  const auto passes = static_cast<double>(by_passes(job).accumulation);
  const double each = static_cast<double>(job.accumulation) / passes;
  for (const auto& [traffic, times] :
       {std::pair(store.first, 1.0), std::pair(store.further, passes - 1)}) {
    timer.add(traffic.forward, each * speeds.forward_seconds, each * speeds.host_seconds / 3,
              speeds.forward_seconds_per_token, times);
    timer.add(traffic.backward, each * speeds.backward_seconds, 2 * each * speeds.host_seconds / 3,
              speeds.backward_seconds_per_token, times);
  }
  return timer.finish(store);
}

}  // namespace overspill
