#include "store/residency.h"

#include <algorithm>
#include <utility>

namespace overspill {
namespace {

constexpr uint64_t kStepKey = 0;

}  // namespace

std::vector<Tenant*> Residency::displaced_by(Areas areas) const {
  std::vector<Tenant*> displaced;
  uint64_t frozen_room_bytes = areas.resident_bytes - areas.adapter_bytes;
  for (const auto& [offset, tenant] : by_offset_) {
    const uint64_t begin = tenant->resident() ? 0 : areas.resident_bytes;
    const uint64_t end = areas.resident_bytes + (tenant->resident() ? 0 : areas.window_bytes);
    const uint64_t frozen_bytes = tenant->resident() && tenant->frozen_ ? tenant->room_bytes : 0;
    if (offset < begin || offset + tenant->room_bytes > end || frozen_bytes > frozen_room_bytes) {
      displaced.push_back(tenant);
    } else {
      frozen_room_bytes -= frozen_bytes;
    }
  }
  return displaced;
}

void Residency::resize(Areas areas) {
  areas_ = areas;
  resident_space_.resize(areas.resident_bytes);
}

bool Residency::make_resident(Tenant& tenant) {
  const uint64_t frozen_bytes = frozen_bytes_ + (tenant.frozen_ ? tenant.room_bytes : 0);
  if (tenant.room_bytes == 0 || frozen_bytes + areas_.adapter_bytes > areas_.resident_bytes) {
    return false;
  }
  const auto offset = resident_space_.allocate(tenant.room_bytes);
  if (!offset) return false;
  place(tenant, *offset);
  tenant.placement_ = Tenant::Placement::kResident;
  frozen_bytes_ = frozen_bytes;
  return true;
}

bool Residency::mark_trained(Tenant& weight) {
  if (weight.frozen_ && weight.resident()) frozen_bytes_ -= weight.room_bytes;
  return std::exchange(weight.frozen_, false);
}

bool Residency::make_resident_on_use(Tenant& tenant) {
  return tenant.role == Role::kWeight && make_resident(tenant);
}

std::optional<Vacancy> Residency::find_vacancy(uint64_t size_bytes, Need need) const {
  const std::optional<uint64_t> start = cheapest_range(size_bytes, need);
  if (!start) return std::nullopt;
  Vacancy cheapest = vacancy_at(*start, size_bytes);
  if (std::ranges::none_of(cheapest.occupants, &Tenant::held)) return cheapest;

  // Held tenants with gaps between them would evict each other at every turn. Packing them from the
  // window's start ends that after a few evictions.
  uint64_t packed_end = areas_.resident_bytes;
  for (auto it = by_offset_.find(packed_end); it != by_offset_.end() && it->second->held_;
       it = by_offset_.find(packed_end)) {
    packed_end += it->second->room_bytes;
  }
  Vacancy packed = vacancy_at(packed_end, size_bytes);
  const bool is_possible = packed_end + size_bytes <= areas_.resident_bytes + areas_.window_bytes &&
                           std::ranges::none_of(packed.occupants, &Tenant::pins);
  return is_possible ? packed : cheapest;
}

Vacancy Residency::vacancy_at(uint64_t offset_bytes, uint64_t size_bytes) const {
  Vacancy vacancy{offset_bytes, {}};
  const auto end = by_offset_.lower_bound(offset_bytes + size_bytes);
  for (auto it = by_offset_.lower_bound(offset_bytes); it != end; ++it) {
    vacancy.occupants.push_back(it->second);
  }
  return vacancy;
}

void Residency::place(Tenant& tenant, uint64_t offset_bytes) {
  by_offset_.emplace(offset_bytes, &tenant);
  tenant.placement_ = Tenant::Placement::kWindow;
  tenant.offset_bytes_ = offset_bytes;
  placed_bytes_ += tenant.room_bytes;
}

void Residency::evict(Tenant& tenant) {
  if (!tenant.placed()) return;
  by_offset_.erase(tenant.offset_bytes_);
  if (tenant.resident()) resident_space_.release(tenant.offset_bytes_, tenant.room_bytes);
  if (tenant.resident() && tenant.frozen_) frozen_bytes_ -= tenant.room_bytes;
  tenant.placement_ = Tenant::Placement::kAbsent;
  placed_bytes_ -= tenant.room_bytes;
}

void Residency::hand_over(Tenant& from, Tenant& to) {
  if (!from.placed()) return;
  by_offset_[from.offset_bytes_] = &to;
  to.offset_bytes_ = from.offset_bytes_;
  to.frozen_ = from.frozen_;
  to.placement_ = std::exchange(from.placement_, Tenant::Placement::kAbsent);
}

void Residency::add(Tenant& tenant) {
  if (tenant.role == Role::kStashed) return stashes_.add(tenant);
  by_key_[tenant.key] = &tenant;
}

void Residency::remove(const Tenant& tenant) {
  if (tenant.role == Role::kStashed) {
    std::erase(expected_pieces_, &tenant);
    return stashes_.remove(tenant);
  }
  if (tenant.held_) std::erase(held_, &tenant);
  const auto found = by_key_.find(tenant.key);
  if (found != by_key_.end() && found->second == &tenant) by_key_.erase(found);
}

bool Residency::record(Tenant& tenant, uint32_t first_chunk, uint32_t end_chunk) {
  if (tenant.role == Role::kStashed) {
    stashes_.mark_read(tenant);
    return true;
  }
  if (tenant.held_) return false;
  hold(tenant);
  // A resident that must be fetched anew counts too, or one look-ahead would fetch all of them.
  const bool is_free = tenant.resident() && tenant.contents() != Contents::kIncomplete;
  horizon_ = 0;
  order_.record({tenant.key, is_free ? 0 : tenant.room_bytes, first_chunk, end_chunk});
  return true;
}

void Residency::hold(Tenant& tenant) {
  if (!is_holding_ || tenant.held_) return;
  held_.push_back(&tenant);
  tenant.held_ = true;
}

std::vector<Tenant*> Residency::end_hold() {
  is_holding_ = false;
  for (Tenant* tenant : held_) tenant->held_ = false;
  return std::exchange(held_, {});
}

void Residency::record_step() {
  horizon_ = 0;
  order_.record({.key = kStepKey});
  ++look_;
}

// Half of the window is for guesses. The other half is for operands, and for gradients on their way
// out. The last guess may overshoot.
void Residency::look_ahead() {
  ++look_;
  const uint64_t limit_bytes = areas_.window_bytes / 2;
  uint64_t bytes = 0;
  expected_pieces_ = stashes_.expected(limit_bytes / 2);
  for (Tenant* piece : expected_pieces_) {
    piece->wanted_in_ = look_;
    bytes += piece->resident() ? 0 : piece->room_bytes;
  }
  bool after_gradient = false;
  for (horizon_ = 0; horizon_ < order_.expected_count() && bytes < limit_bytes; ++horizon_) {
    const Use& use = order_.expected(horizon_);
    if (use.key == kStepKey) break;
    Tenant* tenant = worth_fetching(use);
    if (tenant != nullptr && tenant->wanted_in_ == look_) continue;
    bytes += use.window_bytes;
    if (policy_.spares_room_for_gradients && after_gradient && bytes > limit_bytes) break;
    after_gradient |= (use.key & kGradientKeyBit) != 0 && use.window_bytes > 0;
    if (tenant != nullptr) tenant->wanted_in_ = look_;
  }
}

std::vector<uint64_t> Residency::expected_keys() const {
  std::vector<uint64_t> keys;
  for (size_t i = 0; i < horizon_; ++i) {
    const uint64_t key = order_.expected(i).key;
    if (std::ranges::count(keys, key) == 0) keys.push_back(key);
  }
  return keys;
}

std::vector<uint64_t> Residency::lacking_keys() const {
  std::vector<uint64_t> keys;
  visit_expected([&](const Tenant& tenant, const Use& use) {
    const bool is_lacking = tenant.contents() == Contents::kIncomplete;
    if (is_lacking && std::ranges::count(keys, use.key) == 0) keys.push_back(use.key);
    return true;
  });
  return keys;
}

// Returns nothing if the eviction is ruled out.
std::optional<double> Residency::eviction_cost(const Tenant& tenant, Need need) const {
  if (tenant.pins > 0) return std::nullopt;
  const uint64_t age = now_ - tenant.used_at_;
  const Contents contents = tenant.contents();
  double cost = 1 / static_cast<double>(1 + age);
  if (contents == Contents::kDirty) {
    const bool is_fresh = tenant.role == Role::kGradient && age < policy_.fresh_ticks;
    cost = is_fresh ? policy_.fresh_gradient_cost : policy_.dirty_cost;
  }
  if (tenant.wanted_in_ == look_) {
    const bool is_incomplete = contents == Contents::kIncomplete;
    cost = std::max(cost, is_incomplete ? policy_.expected_incomplete_cost : policy_.expected_cost);
  }
  if (tenant.held_) cost = policy_.held_cost;
  if (need == Need::kCheap && cost > policy_.most_cheap_cost) return std::nullopt;
  return cost * static_cast<double>(tenant.room_bytes);
}

// A range starts at the window's start or at the end of an occupant. [first, last) slides over the
// occupants that each such range overlaps. The first empty range is taken at once.
std::optional<uint64_t> Residency::cheapest_range(uint64_t size_bytes, Need need) const {
  const uint64_t end = areas_.resident_bytes + areas_.window_bytes;
  auto first = by_offset_.lower_bound(areas_.resident_bytes);
  auto last = first;
  double cost = 0;
  double least_cost = 0;
  size_t immovable = 0;
  std::optional<uint64_t> best;
  for (uint64_t start = areas_.resident_bytes; start + size_bytes <= end; ++first) {
    for (; last != by_offset_.end() && last->first < start + size_bytes; ++last) {
      const std::optional<double> added = eviction_cost(*last->second, need);
      cost += added.value_or(0);
      immovable += added ? 0 : 1;
    }
    if (first == last) return start;
    if (immovable == 0 && (!best || cost < least_cost)) {
      best = start;
      least_cost = cost;
    }
    const std::optional<double> removed = eviction_cost(*first->second, need);
    cost -= removed.value_or(0);
    immovable -= removed ? 0 : 1;
    start = first->first + first->second->room_bytes;
  }
  return best;
}

Tenant* Residency::worth_fetching(const Use& use) const {
  const auto found = by_key_.find(use.key);
  return found == by_key_.end() || found->second->consumed ? nullptr : found->second;
}

}  // namespace overspill
