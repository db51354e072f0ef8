#include <deque>
#include <utility>

#include "advice/gpu_places.h"
#include "advice/traffic_model.h"

namespace overspill {
namespace {

// A weight's key is its index plus one.
class CacheModel {
 public:
  CacheModel(const PlannedJob& job, Areas areas, size_t micro_steps)
      : ranks_(static_cast<double>(job.ranks)),
        passes_in_step_(2 * micro_steps),
        places_(gpu_places_of(job).by_weight) {
    residency_.resize(areas);
    for (const PlannedWeight& weight : job.weights) {
      const auto& gradient_type = weight.gradient_type;
      const uint64_t key = weights_.size() + 1;
      residency_.add(
          weights_.emplace_back(weight.count * element_bytes(weight.type), Role::kWeight, key));
      gradients_.emplace_back(gradient_type ? weight.count * element_bytes(*gradient_type) : 0,
                              Role::kGradient, key | kGradientKeyBit);
      if (places_[key - 1].has_weight) residency_.make_resident(weights_.back());
    }
  }

  std::vector<Request> run(std::span<const Request> requests) {
    for (const Request& request : requests) {
      if (request.kind == Request::Kind::kWeight) {
        read(request);
      } else if (request.kind == Request::Kind::kGradient) {
        write_gradient(request);
      } else if (request.kind == Request::Kind::kCarry) {
        if (!places_[request.weight].has_carry) send_down(request, true);
      } else {
        if (request.kind == Request::Kind::kEndOfStep) end_step();
        pass_ = request.kind == Request::Kind::kEndOfStep ? 0 : pass_ + 1;
        misses_.push_back(request);
      }
    }
    return std::move(misses_);
  }

 private:
  void read(const Request& request) {
    PlainTenant& weight = weights_[request.weight];
    place_operand(weight);
    if (request.part >= 1) {  // the rows of a lookup cannot be foreseen
      residency_.tick();
      residency_.record(weight, 0, 1);
    }
    if (weight.state != Contents::kClean) transfer(weight, request);
    fetch_ahead(weight);
  }

  // On several ranks a gradient stays dirty until it has been averaged, and is then dropped.
  void write_gradient(const Request& request) {
    if (const GpuPlace place = places_[request.weight]; place.has_gradient && ranks_ == 1) {
      if (!place.has_state && pass_ + 1 == passes_in_step_) send_down(request, false);
      return;
    }
    PlainTenant& gradient = gradients_[request.weight];
    place_operand(gradient);
    residency_.record(gradient, 0, 0);
    Request sent = request;
    sent.sent_bytes = static_cast<double>(gradient.room_bytes) * (1 - 1 / ranks_);
    send_down(sent, pass_ > 1);
    gradient.state = Contents::kClean;
    if (ranks_ > 1) {
      gradient.state = Contents::kDirty;
      PlainTenant* averaged = std::exchange(being_averaged_, &gradient);
      if (averaged != nullptr && averaged != &gradient) drop(*averaged);
    }
    fetch_ahead(gradient);
  }

  // A gradient or its carry, which must first come up if it is added to.
  void send_down(Request request, bool is_added_to) {
    request.downloaded_bytes = static_cast<double>(gradients_[request.weight].room_bytes) / ranks_;
    request.uploaded_bytes = is_added_to ? request.downloaded_bytes : 0;
    request.is_on_gpu = ranks_ > 1 && places_[request.weight].has_state;
    misses_.push_back(request);
  }

  void end_step() {
    residency_.record_step();
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (gradients_[i].room_bytes == 0 || (places_[i].has_state && ranks_ == 1)) continue;
      drop(gradients_[i]);
      weights_[i].state = Contents::kIncomplete;
      if (!weights_[i].resident()) drop(weights_[i]);
    }
  }

  void fetch_ahead(PlainTenant& operand) {
    ++operand.pins;
    residency_.look_ahead();
    residency_.visit_expected([&](Tenant& tenant, const Use&) {
      PlainTenant& weight = weights_[tenant.key - 1];
      if (weight.state == Contents::kClean) return true;
      if (!place(weight, Need::kCheap)) return false;
      transfer(weight, {Request::Kind::kWeight, weight.key - 1});
      return true;
    });
    --operand.pins;
  }

  void place_operand(PlainTenant& slot) {
    if (!place(slot, Need::kCheap)) place(slot, Need::kCertain);
    residency_.touch(slot);
  }

  bool place(PlainTenant& slot, Need need) {
    if (slot.placed()) return true;
    const auto vacancy = residency_.find_vacancy(slot.room_bytes, need);
    if (!vacancy) return false;
    for (Tenant* other : vacancy->occupants) drop(static_cast<PlainTenant&>(*other));
    residency_.place(slot, vacancy->offset_bytes);
    return true;
  }

  void drop(PlainTenant& slot) {
    residency_.evict(slot);
    slot.state = Contents::kIncomplete;
  }

  void transfer(PlainTenant& slot, Request request) {
    request.sent_bytes = static_cast<double>(slot.room_bytes) * (1 - 1 / ranks_);
    request.uploaded_bytes = static_cast<double>(slot.room_bytes) / ranks_;
    request.is_on_gpu = ranks_ > 1 && places_[request.weight].has_state;
    misses_.push_back(request);
    if (slot.placed() && request.part >= 1) slot.state = Contents::kClean;
  }

  double ranks_;
  size_t passes_in_step_;
  size_t pass_ = 0;
  std::vector<GpuPlace> places_;
  Residency residency_{kDevicePolicy};
  std::deque<PlainTenant> weights_;
  std::deque<PlainTenant> gradients_;  // of no size for a frozen weight
  PlainTenant* being_averaged_ = nullptr;
  std::vector<Request> misses_;
};

}  // namespace

std::vector<Request> cache_misses(const PlannedJob& job, Areas areas, size_t micro_steps,
                                  std::span<const Request> requests) {
  return CacheModel(job, areas, micro_steps).run(requests);
}

}  // namespace overspill
