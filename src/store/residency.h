// Decides, for one tier of memory, which tensors stay, which are evicted and which are fetched
// ahead. Residency holds no data, starts no thread and reads no clock: its owner moves the bytes.
// The arena, the device cache and the traffic model each have one, and differ only in their Policy.
//
// Offsets run through [resident area | window]. Residents are admitted first come, first served,
// and never displace each other, since least recently used would keep nothing of a cyclic scan.
// All other tensors pass through the window. The owner's lock guards a Residency and its tenants.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "store/range_allocator.h"
#include "store/stash_order.h"
#include "store/tenant.h"
#include "store/use_order.h"

namespace overspill {

// Costs are for each byte that is evicted, and the highest that applies counts. A clean tensor that
// is not expected costs 1 / (1 + age). The costs of expected tensors must exceed `most_cheap_cost`,
// or guesses would evict each other without end.
struct Policy {
  double dirty_cost;
  double fresh_gradient_cost;  // dirty, and used within the last `fresh_ticks`
  uint64_t fresh_ticks;
  double expected_cost;
  double expected_incomplete_cost;  // only the room is lost
  double held_cost;
  double most_cheap_cost;  // see Need
  // Whether the last guess must fit in full if a gradient will need room before that guess is used.
  bool spares_room_for_gradients;
};

// Evicting a dirty tensor makes the caller wait for a write. Reading a tensor twice is worse still.
inline constexpr Policy kHostPolicy{.dirty_cost = 16,
                                    .fresh_gradient_cost = 16,
                                    .fresh_ticks = 0,
                                    .expected_cost = 1 << 20,
                                    .expected_incomplete_cost = 1 << 20,
                                    .held_cost = 1 << 22,
                                    .most_cheap_cost = 1,
                                    .spares_room_for_gradients = true};

// A write-back is only queued, so a guess may cause one. A fresh gradient is about to be averaged
// over the ranks, so an eviction would send the gradient to the disk and straight back.
inline constexpr Policy kDevicePolicy{.dirty_cost = 4,
                                      .fresh_gradient_cost = 256,
                                      .fresh_ticks = 32,
                                      .expected_cost = 16,
                                      .expected_incomplete_cost = 5,
                                      .held_cost = 1024,
                                      .most_cheap_cost = 4,
                                      .spares_room_for_gradients = false};

struct Areas {
  uint64_t window_bytes = 0;    // for tensors that pass through
  uint64_t resident_bytes = 0;  // for tensors that stay
  uint64_t adapter_bytes = 0;   // of the resident area, what frozen weights must leave free
};

enum class Need : uint8_t {
  kCheap,    // evicts nothing that costs more than Policy::most_cheap_cost; every guess is cheap
  kCertain,  // evicts whatever is not pinned
};

// A range of the window, and the tenants that are in the way.
struct Vacancy {
  uint64_t offset_bytes;
  std::vector<Tenant*> occupants;
};

class Residency {
 public:
  explicit Residency(const Policy& policy) : policy_(policy) {}

  // Before resize(), evict all that displaced_by() names.
  [[nodiscard]] std::vector<Tenant*> displaced_by(Areas areas) const;
  void resize(Areas areas);

  // Placement. Each takes a tenant that is not placed, and returns true on success.
  bool make_resident(Tenant& tenant);
  // Weights count as frozen until this call, which returns whether it was the first.
  bool mark_trained(Tenant& weight);
  // A weight that is used gets resident room that has come free since the weight was made.
  bool make_resident_on_use(Tenant& tenant);
  // Makes the tenant resident, or else clears a vacancy through `evict(occupant)` and fills it.
  template <typename Evict>
  bool admit(Tenant& tenant, Need need, const Evict& evict) {
    if (make_resident_on_use(tenant)) return true;
    const std::optional<Vacancy> vacancy = find_vacancy(tenant.room_bytes, need);
    if (!vacancy) return false;
    for (Tenant* occupant : vacancy->occupants) evict(*occupant);
    place(tenant, vacancy->offset_bytes);
    return true;
  }

  // The steps of admit(), for an owner whose evictions can wait or fail.
  [[nodiscard]] std::optional<Vacancy> find_vacancy(uint64_t size_bytes, Need need) const;
  void place(Tenant& tenant, uint64_t offset_bytes);  // in a vacancy that has been cleared
  void evict(Tenant& tenant);                         // does nothing to an absent tenant
  // Passes the room of a placed tenant to an absent one of the same size.
  void hand_over(Tenant& from, Tenant& to);

  [[nodiscard]] uint64_t placed_bytes() const { return placed_bytes_; }
  [[nodiscard]] uint64_t resident_bytes() const { return resident_space_.used_bytes(); }

  // The order of use. A key names the last tenant that was added with that key, until remove().
  void add(Tenant& tenant);
  void remove(const Tenant& tenant);

  // Ages are counted in ticks.
  void tick() { ++now_; }
  void touch(Tenant& tenant) const { tenant.used_at_ = now_; }

  // A use that reads these chunks. The range is empty for an overwrite or a scattered lookup.
  // Returns false for a held tenant, whose further uses are no part of the order.
  bool record(Tenant& tenant, uint32_t first_chunk, uint32_t end_chunk);
  // Nothing is fetched ahead across this point, because every weight changes there.
  void record_step();
  void begin_reading_stash(const Tenant& last_piece) { stashes_.begin_reading(last_piece); }

  // During a hold, several micro-batches use the same tensors in turn. So each tenant that is used
  // becomes held: only a certain need evicts it, and its owner puts off its write-back.
  void begin_hold() { is_holding_ = true; }
  void hold(Tenant& tenant);        // record() calls this; does nothing outside a hold
  std::vector<Tenant*> end_hold();  // returns the tenants that were held

  // Protects a tenant whose use is no part of the order, until the next call or look-ahead.
  void set_wanted(Tenant& tenant, bool is_wanted) const {
    tenant.wanted_in_ = is_wanted ? look_ : 0;
  }

  // Call after record(). Chooses the uses to fetch ahead, and protects their tenants.
  void look_ahead();
  [[nodiscard]] const std::vector<Tenant*>& expected_pieces() const { return expected_pieces_; }
  [[nodiscard]] std::vector<uint64_t> expected_keys() const;  // in order, each once
  // Those whose values have yet to be fetched.
  [[nodiscard]] std::vector<uint64_t> lacking_keys() const;
  // Calls `visit(tenant, use)` for the expected uses in order, while `visit` returns true.
  template <typename Visit>
  bool visit_expected(const Visit& visit) const {
    for (size_t i = 0; i < horizon_; ++i) {
      const Use& use = order_.expected(i);
      Tenant* tenant = worth_fetching(use);
      if (tenant != nullptr && !visit(*tenant, use)) return false;
    }
    return true;
  }

 private:
  [[nodiscard]] std::optional<double> eviction_cost(const Tenant& tenant, Need need) const;
  [[nodiscard]] std::optional<uint64_t> cheapest_range(uint64_t size_bytes, Need need) const;
  [[nodiscard]] Vacancy vacancy_at(uint64_t offset_bytes, uint64_t size_bytes) const;
  [[nodiscard]] Tenant* worth_fetching(const Use& use) const;

  Policy policy_;
  Areas areas_;
  RangeAllocator resident_space_;
  std::map<uint64_t, Tenant*> by_offset_;
  uint64_t placed_bytes_ = 0;
  uint64_t frozen_bytes_ = 0;  // of the residents

  std::unordered_map<uint64_t, Tenant*> by_key_;
  UseOrder order_;
  StashOrder stashes_;
  std::vector<Tenant*> expected_pieces_;
  bool is_holding_ = false;
  std::vector<Tenant*> held_;
  size_t horizon_ = 0;  // how many of the order's expected uses are fetched ahead
  uint64_t now_ = 1;
  uint64_t look_ = 1;  // counts look-aheads
};

}  // namespace overspill
