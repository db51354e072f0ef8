#include "advice/script.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "advice/shares.h"
#include "overspill/engine.h"
#include "overspill/size.h"

namespace overspill {
namespace {

constexpr int kScriptedSteps = 4;

class ScriptWriter {
 public:
  ScriptWriter(const PlannedJob& job, uint64_t stage_bytes)
      : job_(job),
        stage_bytes_(stage_bytes),
        stays_(job.weights.size()),
        current_(job.weights.size()),
        uses_left_(job.weights.size()),
        gradient_part_(job.weights.size()) {
    uint64_t room_bytes = job.device_resident_bytes;
    for (const PlannedUse& use : job.uses) {
      if (stays_[use.weight] || whole_bytes(use.weight) > room_bytes) continue;
      stays_[use.weight] = true;
      room_bytes -= whole_bytes(use.weight);
    }
  }

  std::vector<Request> write(size_t micro_steps) {
    for (int step = 0; step < kScriptedSteps; ++step) {
      for (size_t i = 0; i < micro_steps; ++i) {
        for (const PlannedUse& use : job_.uses) read(use);
        requests_.push_back({Request::Kind::kEndOfPass});
        backward(i);
        requests_.push_back({Request::Kind::kEndOfPass});
      }
      requests_.push_back({Request::Kind::kEndOfStep});
      for (size_t i = 0; i < current_.size(); ++i) {
        if (job_.weights[i].gradient_type) current_[i] = false;
      }
    }
    return requests_;
  }

 private:
  void backward(size_t micro_step) {
    const auto& uses = job_.uses;
    for (const PlannedUse& use : uses) ++uses_left_[use.weight];
    std::ranges::fill(gradient_part_, 0);
    for (size_t i = uses.size(); i-- > 0;) {
      const auto layer = uses[i].recomputed_layer;
      if (layer && (i + 1 == uses.size() || uses[i + 1].recomputed_layer != layer)) {
        size_t first = i;
        while (first > 0 && uses[first - 1].recomputed_layer == layer) --first;
        for (; first <= i; ++first) read(uses[first]);
      }
      if (uses[i].kind == UseKind::kFactor) read(uses[i]);
      if (job_.weights[uses[i].weight].gradient_type) add_gradient(uses[i], micro_step);
    }
  }

  void read(const PlannedUse& use) {
    if (current_[use.weight]) return;
    // The ranks gather whole tensors.
    const double part = job_.ranks > 1 ? 1 : part_used(use, 1);
    requests_.push_back(
        {Request::Kind::kWeight, use.weight, part, sent_of(whole_bytes(use.weight))});
    if (stage_bytes_ == 0 || part < 1) return;
    current_[use.weight] = true;
    if (!stays_[use.weight]) pass_through_stage(use.weight, whole_bytes(use.weight));
  }

  // A tied weight's gradient is written at each use on one rank, and reduced once on several.
  void add_gradient(const PlannedUse& use, size_t micro_step) {
    const PlannedWeight& weight = job_.weights[use.weight];
    const uint64_t bytes = weight.count * element_bytes(*weight.gradient_type);
    double& part = gradient_part_[use.weight];
    part = std::max(part, part_used(use, job_.ranks));
    if (stage_bytes_ > 0) pass_through_stage(std::nullopt, bytes);
    if (--uses_left_[use.weight] > 0 && job_.ranks > 1) return;
    requests_.push_back({Request::Kind::kGradient, use.weight, part, sent_of(bytes)});
    if (uses_left_[use.weight] == 0 && micro_step >= kPlainMicroSteps && has_carry(job_, weight)) {
      requests_.push_back({Request::Kind::kCarry, use.weight, part});
    }
  }

  // The stage drops what was used longest ago.
  void pass_through_stage(std::optional<size_t> weight, uint64_t bytes) {
    staged_.emplace_back(weight, bytes);
    staged_bytes_ += bytes;
    for (; staged_.size() > 1 && staged_bytes_ > stage_bytes_; staged_.pop_front()) {
      if (staged_.front().first) current_[*staged_.front().first] = false;
      staged_bytes_ -= staged_.front().second;
    }
  }

  // Tokens are taken to be equally likely. Those of real text cluster, and touch fewer chunks.
  [[nodiscard]] double part_used(const PlannedUse& use, size_t ranks) const {
    if (use.kind != UseKind::kLookup) return 1;
    const auto chunks = static_cast<double>(
        divide_up(job_.weights[use.weight].count, EngineOptions().chunk_elements));
    return 1 - std::pow(1 - 1 / chunks, static_cast<double>(job_.tokens * ranks));
  }

  [[nodiscard]] uint64_t whole_bytes(size_t weight) const {
    return job_.weights[weight].count * element_bytes(job_.weights[weight].type);
  }
  [[nodiscard]] double sent_of(uint64_t bytes) const {
    return static_cast<double>(bytes) * (1 - 1 / static_cast<double>(job_.ranks));
  }

  const PlannedJob& job_;
  uint64_t stage_bytes_;
  std::vector<bool> stays_;    // on the GPU
  std::vector<bool> current_;  // on the stage
  std::vector<size_t> uses_left_;
  std::vector<double> gradient_part_;
  std::deque<std::pair<std::optional<size_t>, uint64_t>> staged_;  // a gradient has no index
  uint64_t staged_bytes_ = 0;
  std::vector<Request> requests_;
};

}  // namespace

std::vector<Request> script_of(const PlannedJob& job, size_t micro_steps, uint64_t stage_bytes) {
  return ScriptWriter(job, stage_bytes).write(micro_steps);
}

}  // namespace overspill
