#include "store/residency.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <set>

#include "overspill/size.h"
#include "simulator/random.h"

namespace overspill {
namespace {

std::vector<uint64_t> play(UseOrder& order, const std::vector<uint64_t>& keys) {
  for (const uint64_t key : keys) order.record({.key = key});
  std::vector<uint64_t> expected(order.expected_count());
  for (size_t i = 0; i < expected.size(); ++i) expected[i] = order.expected(i).key;
  return expected;
}

TEST(UseOrder, FollowsEachPassAndRecoversFromAnother) {
  using Keys = std::vector<uint64_t>;
  UseOrder order;
  EXPECT_EQ(play(order, {1, 2, 3, 4, 3, 2}), Keys{});  // a first backward pass is no forward pass
  EXPECT_EQ(play(order, {1, 2}), Keys{3});
  EXPECT_EQ(play(order, {3}), (Keys{4, 3, 2}));
  EXPECT_EQ(play(order, {4, 1, 2, 3, 4, 1, 2, 3}), (Keys{4, 1, 2, 3}));  // evaluation
  EXPECT_EQ(play(order, {4, 3}), Keys{2});
}

TEST(UseOrder, KeepsFollowingWhenItForgets) {
  UseOrder order;
  for (uint64_t i = 0; i < 200'000; ++i) order.record({.key = i % 1000});
  EXPECT_EQ(play(order, {0}).at(100), 101);
}

// A window that is filled by four clean tensors of 1 MiB: three weights, then a gradient.
class FullWindow {
 public:
  explicit FullWindow(const Policy& policy) : residency(policy) {
    residency.resize({.window_bytes = 4 * kMiB});
    for (uint64_t i = 0; i < 4; ++i) {
      PlainTenant& slot = slots.emplace_back(kMiB, i < 3 ? Role::kWeight : Role::kGradient, i + 1);
      slot.state = Contents::kClean;
      residency.add(slot);
      residency.place(slot, i * kMiB);
      residency.touch(slot);
    }
    residency.tick();
  }

  std::optional<uint64_t> first_victim(uint64_t count, Need need) const {
    const auto vacancy = residency.find_vacancy(count * kMiB, need);
    if (!vacancy) return std::nullopt;
    EXPECT_EQ(vacancy->occupants.size(), count);
    return vacancy->offset_bytes / kMiB;
  }

  // Uses the four tensors in turn, three times, so that the first two are expected next.
  void expect_first_two() {
    for (size_t i = 0; i < 12; ++i) residency.record(slots[i % 4], 0, 1);
    residency.look_ahead();
    ASSERT_EQ(residency.expected_keys(), (std::vector<uint64_t>{1, 2}));
  }

  Residency residency;
  std::deque<PlainTenant> slots;
};

TEST(Residency, TheOldestGoesFirst) {
  FullWindow window(kHostPolicy);
  for (const size_t i : {0, 1, 3}) window.residency.touch(window.slots[i]);
  EXPECT_EQ(window.first_victim(1, Need::kCertain), 2);
}

TEST(Residency, WritingBackBeatsFetchingTwiceAndOnlyADevicesGuessMayCauseIt) {
  for (const Policy* policy : {&kHostPolicy, &kDevicePolicy}) {
    FullWindow window(*policy);
    window.expect_first_two();
    window.slots[2].state = Contents::kDirty;
    window.slots[3].pins = 1;
    EXPECT_EQ(window.first_victim(1, Need::kCertain), 2);
    EXPECT_EQ(window.first_victim(1, Need::kCheap).has_value(), policy == &kDevicePolicy);
  }
}

TEST(Residency, AHeldTensorGoesLastAndCountsOnceInTheOrder) {
  for (const Policy* policy : {&kHostPolicy, &kDevicePolicy}) {
    FullWindow window(*policy);
    window.residency.begin_hold();
    for (const bool is_first : {true, false}) {
      for (const size_t i : {0, 1, 3})
        EXPECT_EQ(window.residency.record(window.slots[i], 0, 1), is_first);
    }
    window.slots[2].state = Contents::kDirty;
    EXPECT_EQ(window.first_victim(1, Need::kCertain), 2);
    EXPECT_EQ(window.first_victim(2, Need::kCheap), std::nullopt);
    EXPECT_EQ(window.first_victim(4, Need::kCertain), 0);
    window.residency.remove(window.slots[1]);
    EXPECT_EQ(window.residency.end_hold().size(), 2);
    EXPECT_EQ(window.first_victim(1, Need::kCheap), 0);
  }
}

TEST(Residency, APinSplitsTheWindow) {
  FullWindow window(kHostPolicy);
  window.slots[1].pins = 1;
  EXPECT_EQ(window.first_victim(2, Need::kCertain), 2);
  EXPECT_EQ(window.first_victim(3, Need::kCertain), std::nullopt);
}

TEST(Residency, ADeviceKeepsAGradientForTheOtherRanksUntilItIsStale) {
  FullWindow window(kDevicePolicy);
  window.expect_first_two();
  window.slots[2].pins = 1;
  window.slots[3].state = Contents::kDirty;
  EXPECT_LT(window.first_victim(1, Need::kCertain).value_or(3), 2);
  EXPECT_EQ(window.first_victim(1, Need::kCheap), std::nullopt);
  for (uint64_t i = 0; i < kDevicePolicy.fresh_ticks; ++i) window.residency.tick();
  EXPECT_EQ(window.first_victim(1, Need::kCheap), 3);
}

TEST(Residency, NothingIsFetchedAheadAcrossAStep) {
  FullWindow window(kDevicePolicy);
  for (size_t i = 0; i < 11; ++i) {
    window.residency.record(window.slots[i % 4], 0, 1);
    if (i % 4 == 3) window.residency.record_step();
  }
  window.residency.look_ahead();
  EXPECT_EQ(window.residency.expected_keys(), std::vector<uint64_t>{4});
}

// Drives a Residency as its owners do, with random sizes, uses, pins, writes and resizes.
class RandomOwner {
 public:
  RandomOwner(const Policy& policy, uint64_t seed) : random_(seed), residency_(policy) {
    resize();
    for (uint64_t key = 1; key <= 24; ++key) {
      const Role role = random_.pick({Role::kWeight, Role::kWeight, Role::kGradient});
      residency_.add(slots_.emplace_back(random_size(8), role, key));
    }
  }

  void act() {
    next_ = random_.one_in(12) ? random_.below(slots_.size()) : (next_ + 1) % slots_.size();
    use(slots_[next_]);
    for (PlainTenant& slot : slots_) {
      if (random_.one_in(2)) slot.pins = 0;
    }
    if (random_.one_in(40)) residency_.record_step();
    if (random_.one_in(10)) drop(slots_[random_.below(slots_.size())]);
    if (random_.one_in(80)) resize();
    check_layout();
  }

  size_t guesses = 0;
  size_t refusals = 0;

 private:
  static constexpr uint64_t kUnitBytes = 512;

  uint64_t random_size(uint64_t most_units) { return kUnitBytes * (1 + random_.below(most_units)); }

  void use(PlainTenant& slot) {
    if (!slot.placed() && !admit(slot, Need::kCertain, {})) {
      ++refusals;
      EXPECT_LT(widest_gap_between_pins(), slot.room_bytes);
      return;
    }
    slot.pins = 1;
    slot.state = random_.pick({Contents::kClean, Contents::kClean, Contents::kDirty});
    residency_.tick();
    residency_.touch(slot);
    residency_.record(slot, 0, 1);
    residency_.look_ahead();
    const std::vector<uint64_t> expected = residency_.expected_keys();
    residency_.visit_expected([&](Tenant& tenant, const Use&) {
      guesses += tenant.placed() ? 0 : 1;
      return tenant.placed() || admit(tenant, Need::kCheap, expected);
    });
  }

  bool admit(Tenant& tenant, Need need, const std::vector<uint64_t>& protected_keys) {
    const bool admitted = residency_.admit(tenant, need, [&](Tenant& victim) {
      EXPECT_EQ(victim.pins, 0);
      EXPECT_FALSE(victim.resident());
      EXPECT_EQ(std::ranges::count(protected_keys, victim.key), 0);
      drop(static_cast<PlainTenant&>(victim));
    });
    EXPECT_EQ(admitted, tenant.placed());
    EXPECT_TRUE(tenant.role == Role::kWeight || !tenant.resident());
    return admitted;
  }

  void drop(PlainTenant& slot) {
    residency_.evict(slot);
    slot.state = Contents::kIncomplete;
    slot.pins = 0;
  }

  void resize() {
    areas_ = {.window_bytes = random_size(40), .resident_bytes = random_size(30)};
    for (Tenant* tenant : residency_.displaced_by(areas_)) drop(static_cast<PlainTenant&>(*tenant));
    residency_.resize(areas_);
  }

  [[nodiscard]] uint64_t widest_gap_between_pins() const {
    const uint64_t window_bytes = areas_.window_bytes;
    const uint64_t resident_bytes = areas_.resident_bytes;
    std::set<std::pair<uint64_t, uint64_t>> pinned{{resident_bytes + window_bytes, 0}};
    for (const PlainTenant& slot : slots_) {
      if (slot.pins > 0 && !slot.resident()) pinned.emplace(slot.offset_bytes(), slot.room_bytes);
    }
    uint64_t widest = 0;
    uint64_t begin = resident_bytes;
    for (const auto& [offset, size_bytes] : pinned) {
      widest = std::max(widest, offset - begin);
      begin = offset + size_bytes;
    }
    return widest;
  }

  // Each tenant lies in its own area, no two overlap, and the totals are true.
  void check_layout() const {
    const uint64_t window_bytes = areas_.window_bytes;
    const uint64_t resident_bytes = areas_.resident_bytes;
    std::vector<bool> taken((window_bytes + resident_bytes) / kUnitBytes);
    uint64_t placed_bytes = 0;
    uint64_t staying_bytes = 0;
    for (const PlainTenant& slot : slots_) {
      if (!slot.placed()) continue;
      const uint64_t end = slot.offset_bytes() + slot.room_bytes;
      ASSERT_GE(slot.offset_bytes(), slot.resident() ? 0 : resident_bytes);
      ASSERT_LE(end, resident_bytes + (slot.resident() ? 0 : window_bytes));
      for (uint64_t unit = slot.offset_bytes() / kUnitBytes; unit < end / kUnitBytes; ++unit) {
        ASSERT_FALSE(taken[unit]);
        taken[unit] = true;
      }
      placed_bytes += slot.room_bytes;
      staying_bytes += slot.resident() ? slot.room_bytes : 0;
    }
    EXPECT_EQ(residency_.placed_bytes(), placed_bytes);
    EXPECT_EQ(residency_.resident_bytes(), staying_bytes);
  }

  simulator::Random random_;
  Residency residency_;
  Areas areas_;
  std::deque<PlainTenant> slots_;
  size_t next_ = 0;
};

TEST(Residency, KeepsItsInvariantsUnderRandomUse) {
  for (const Policy* policy : {&kDevicePolicy, &kHostPolicy}) {
    size_t guesses = 0;
    size_t refusals = 0;
    for (uint64_t seed = 0; seed < 60 && !HasFailure(); ++seed) {
      SCOPED_TRACE(seed);
      RandomOwner owner(*policy, seed);
      for (int i = 0; i < 300 && !HasFailure(); ++i) owner.act();
      guesses += owner.guesses;
      refusals += owner.refusals;
    }
    EXPECT_GT(guesses, 1000);
    EXPECT_GT(refusals, 100);
  }
}

}  // namespace
}  // namespace overspill
