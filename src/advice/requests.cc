#include <algorithm>
#include <cmath>

#include "advice/shards.h"
#include "advice/traffic_model.h"
#include "overspill/engine.h"
#include "overspill/size.h"

namespace overspill {
namespace {

constexpr int kModelledSteps = 4;

class RequestWriter {
 public:
  explicit RequestWriter(const PlannedJob& job)
      : job_(job), uses_left_(job.weights.size()), gradient_part_(job.weights.size()) {}

  std::vector<Request> write(size_t micro_steps) {
    for (int step = 0; step < kModelledSteps; ++step) {
      for (size_t i = 0; i < micro_steps; ++i) {
        for (const PlannedUse& use : job_.uses) read(use);
        requests_.push_back({Request::Kind::kEndOfPass});
        backward(i);
        requests_.push_back({Request::Kind::kEndOfPass});
      }
      requests_.push_back({Request::Kind::kEndOfStep});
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
    // The ranks gather whole tensors, and the host never sees the indices of a lookup on a GPU.
    const bool is_whole = job_.ranks > 1 || (job_.on_gpu && use.kind == UseKind::kLookup);
    const double part = is_whole ? 1 : part_used(use, 1);
    requests_.push_back({Request::Kind::kWeight, use.weight, part});
  }

  // A tied weight's gradient is written at each use on one rank, and reduced once on several.
  void add_gradient(const PlannedUse& use, size_t micro_step) {
    const PlannedWeight& weight = job_.weights[use.weight];
    double& part = gradient_part_[use.weight];
    part = std::max(part, part_used(use, job_.ranks));
    if (--uses_left_[use.weight] > 0 && job_.ranks > 1) return;
    requests_.push_back({Request::Kind::kGradient, use.weight, part});
    if (uses_left_[use.weight] == 0 && micro_step >= kPlainMicroSteps && has_carry(job_, weight)) {
      requests_.push_back({Request::Kind::kCarry, use.weight, part});
    }
  }

  // Tokens are taken to be equally likely. Those of real text cluster, and touch fewer chunks.
  [[nodiscard]] double part_used(const PlannedUse& use, size_t ranks) const {
    const auto chunks = static_cast<double>(
        divide_up(job_.weights[use.weight].count, EngineOptions().chunk_elements));
    const double chance = use.token_share / (use.kind == UseKind::kLookup ? chunks : 1);
    return 1 - std::pow(1 - chance, static_cast<double>(job_.tokens * ranks));
  }

  const PlannedJob& job_;
  std::vector<size_t> uses_left_;
  std::vector<double> gradient_part_;
  std::vector<Request> requests_;
};

}  // namespace

std::vector<Request> requests_of(const PlannedJob& job, size_t micro_steps) {
  return RequestWriter(job).write(micro_steps);
}

}  // namespace overspill
