#include <algorithm>
#include <deque>
#include <utility>

#include "advice/shards.h"
#include "advice/traffic_model.h"

namespace overspill {
namespace {

struct Parameter;

// Writes take no time in the model, so a tensor is always clean.
struct ModelTensor : Tenant {
  ModelTensor(Parameter& parameter, uint64_t size_bytes, Role tensor_role, uint64_t order_key)
      : Tenant(size_bytes, tensor_role, order_key), owner(parameter) {
    consumed = role == Role::kGradient;  // until a backward pass makes the gradient
  }
  [[nodiscard]] Contents contents() const override { return Contents::kClean; }
  [[nodiscard]] double bytes(double part = 1) const {
    return part * static_cast<double>(room_bytes);
  }

  Parameter& owner;
  double loaded_part = 0;
  double stored_part = 0;  // of a gradient: the share that is not zero
};

struct Parameter {
  Parameter(const WeightShard& shard, uint64_t index)
      : weight(*this, shard.weight_bytes, Role::kWeight, 2 * index + 1),
        gradient(*this, shard.gradient_bytes, Role::kGradient, weight.key | kGradientKeyBit),
        carry(*this, shard.carry_bytes, Role::kGradient, gradient.key + 1) {
    for (const uint64_t bytes : shard.state_bytes)
      state.emplace_back(*this, bytes, Role::kState, 0);
  }

  ModelTensor weight;
  ModelTensor gradient;
  ModelTensor carry;
  std::deque<ModelTensor> state;
  bool is_eager = false;
  bool has_pending_update = false;
};

class EngineModel {
 public:
  EngineModel(const PlannedJob& job, const Layout& layout) : on_gpu_(job.on_gpu) {
    residency_.resize(layout.areas());
    for (const PlannedWeight& weight : job.weights) {
      Parameter& added = parameters_.emplace_back(stored_shard(job, weight), parameters_.size());
      added.is_eager = weight.is_eager;
      if (added.gradient.room_bytes > 0) residency_.mark_trained(added.weight);
      residency_.make_resident(added.weight);
      for (Tenant* each : {&added.weight, &added.gradient, &added.carry}) residency_.add(*each);
    }
  }

  std::vector<PassTraffic> run(std::span<const Request> requests) {
    std::vector<PassTraffic> passes;
    for (const Request& request : requests) {
      if (request.kind == Request::Kind::kEndOfPass) {
        passes.push_back(std::exchange(pass_, {}));
      } else if (request.kind == Request::Kind::kEndOfStep) {
        end_step();
      } else if (request.is_on_gpu) {
        pass_.sent_bytes += request.sent_bytes;
      } else {
        serve(request, parameters_[request.weight]);
      }
    }
    return passes;
  }

 private:
  void serve(const Request& request, Parameter& parameter) {
    const bool for_weight = request.kind == Request::Kind::kWeight;
    ModelTensor& gradient =
        request.kind == Request::Kind::kCarry ? parameter.carry : parameter.gradient;
    ModelTensor& tensor = for_weight ? parameter.weight : gradient;
    if (!for_weight && parameter.has_pending_update) update(parameter);
    if (std::exchange(tensor.consumed, false)) residency_.make_resident(tensor);

    residency_.record(tensor, 0, for_weight && request.part >= 1 ? 1 : 0);
    residency_.tick();
    residency_.look_ahead();
    place(tensor, Need::kCertain);
    residency_.touch(tensor);
    if (for_weight) {
      bring(parameter, request.part);
    } else {
      add_to(tensor, request.part);
    }
    pass_.sent_bytes += request.sent_bytes;
    pass_.uploaded_bytes += request.uploaded_bytes;
    pass_.downloaded_bytes += request.downloaded_bytes;
    if (request.sent_bytes > 0) pass_.updated_bytes += 2 * tensor.bytes();  // copied to the cache

    ++tensor.pins;
    const bool is_done = fetch_ahead();
    --tensor.pins;
    if (!is_done) fetch_ahead();  // with the room that the end of the lease frees
  }

  bool fetch_ahead() {
    return residency_.visit_expected([&](Tenant& tenant, const Use& use) {
      auto& tensor = static_cast<ModelTensor&>(tenant);
      const bool is_weight = tensor.role == Role::kWeight;
      if (is_weight && use.end_chunk == 0 && !tensor.owner.has_pending_update) return true;
      if (!place(tensor, Need::kCheap)) return false;
      if (is_weight) {
        bring(tensor.owner, 1);
      } else {
        load(tensor, tensor.stored_part);
      }
      return true;
    });
  }

  bool place(ModelTensor& tensor, Need need) {
    const auto evict = [&](Tenant& other) { drop(static_cast<ModelTensor&>(other)); };
    return tensor.placed() || residency_.admit(tensor, need, evict);
  }

  void drop(ModelTensor& tensor) {
    residency_.evict(tensor);
    tensor.loaded_part = 0;
  }

  void load(ModelTensor& tensor, double part) {
    if (tensor.resident()) return;
    pass_.read_bytes += tensor.bytes(std::max(0.0, part - tensor.loaded_part));
    if (tensor.placed()) tensor.loaded_part = std::max(tensor.loaded_part, part);
  }

  void bring(Parameter& parameter, double part) {
    if (parameter.has_pending_update) update(parameter);
    load(parameter.weight, part);
  }

  void add_to(ModelTensor& gradient, double part) {
    if (gradient.resident()) {
      if (!on_gpu_) pass_.updated_bytes += gradient.bytes();  // for its norm
      return;
    }
    load(gradient, gradient.stored_part);
    gradient.loaded_part = 1;
    gradient.stored_part = std::max(gradient.stored_part, part);
    pass_.written_bytes += gradient.bytes(gradient.stored_part);
  }

  void update(Parameter& parameter) {
    const auto rewrite = [&](ModelTensor& tensor) {
      load(tensor, 1);
      if (tensor.resident()) pass_.updated_bytes += 2 * tensor.bytes();
      if (!tensor.resident()) pass_.written_bytes += tensor.bytes();
    };
    rewrite(parameter.weight);
    std::ranges::for_each(parameter.state, rewrite);
    ModelTensor& gradient = parameter.gradient;
    load(gradient, gradient.stored_part);
    if (gradient.resident()) pass_.updated_bytes += gradient.bytes();
    drop(gradient);
    gradient.stored_part = 0;
    parameter.has_pending_update = false;
  }

  void end_step() {
    for (Parameter& parameter : parameters_) {
      drop(parameter.carry);
      parameter.carry.stored_part = 0;
      parameter.carry.consumed = true;
      parameter.has_pending_update |= !std::exchange(parameter.gradient.consumed, true);
      if (!parameter.has_pending_update || has_state_) continue;
      for (ModelTensor& tensor : parameter.state) residency_.make_resident(tensor);
    }
    has_state_ = true;
    for (Parameter& parameter : parameters_) {
      if (!parameter.is_eager || !parameter.has_pending_update) continue;
      update(parameter);
      if (parameter.weight.placed() && !parameter.weight.resident()) drop(parameter.weight);
    }
    fetch_ahead();
  }

  bool on_gpu_;
  Residency residency_{kHostPolicy};
  std::deque<Parameter> parameters_;
  bool has_state_ = false;
  PassTraffic pass_;
};

}  // namespace

std::vector<PassTraffic> traffic_of(const PlannedJob& job, const Layout& layout,
                                    std::span<const Request> requests) {
  return EngineModel(job, layout).run(requests);
}

}  // namespace overspill
