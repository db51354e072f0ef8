// What Residency knows of a tensor: a size, a key in the order of use, and what its room holds.
#pragma once

#include <cstddef>
#include <cstdint>

namespace overspill {

enum class Role : uint8_t { kWeight, kGradient, kState, kStashed };

// A gradient's key is its weight's key with this bit set.
inline constexpr uint64_t kGradientKeyBit = uint64_t{1} << 63;

// What a tenant's room holds, which decides what an eviction costs.
enum class Contents : uint8_t {
  kIncomplete,  // the values have yet to be fetched
  kClean,       // values that the tier below also has
  kDirty,       // values that must be written back first
};

class Tenant {
 public:
  Tenant(uint64_t room, Role tensor_role, uint64_t order_key)
      : room_bytes(room),
        role(tensor_role),
        key(order_key),
        frozen_(tensor_role == Role::kWeight) {}
  Tenant(const Tenant&) = delete;
  Tenant& operator=(const Tenant&) = delete;
  virtual ~Tenant() = default;

  [[nodiscard]] virtual Contents contents() const = 0;

  [[nodiscard]] bool placed() const { return placement_ != Placement::kAbsent; }
  [[nodiscard]] bool resident() const { return placement_ == Placement::kResident; }
  [[nodiscard]] bool held() const { return held_; }  // see Residency::begin_hold
  [[nodiscard]] uint64_t offset_bytes() const { return offset_bytes_; }  // valid while placed

  const uint64_t room_bytes;
  const Role role;
  const uint64_t key;       // names the tensor in the order of use; 0 for none
  size_t pins = 0;          // a pinned tenant is never evicted
  bool consumed = false;    // a gradient that a step has taken, so not worth fetching ahead
  uint64_t stash_rank = 0;  // see StashOrder; fixed once the tenant has been added

 private:
  friend class Residency;
  enum class Placement : uint8_t { kAbsent, kWindow, kResident };

  Placement placement_ = Placement::kAbsent;
  bool frozen_;  // a weight that has had no gradient
  bool held_ = false;
  uint64_t offset_bytes_ = 0;
  uint64_t used_at_ = 0;    // on Residency's count of ticks
  uint64_t wanted_in_ = 0;  // the last look-ahead that expected the tenant
};

// A tenant whose bytes lie outside the engine, on a GPU or nowhere. Its owner sets `state`.
struct PlainTenant : Tenant {
  using Tenant::Tenant;
  [[nodiscard]] Contents contents() const override { return state; }

  Contents state = Contents::kIncomplete;
};

}  // namespace overspill
