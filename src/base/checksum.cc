#include "base/checksum.h"

#ifdef OVERSPILL_XXHASH_DISPATCH
#include <xxh_x86dispatch.h>
#else
#include <xxhash.h>
#endif

#include <new>

namespace overspill {
namespace {

// xxHash picks its instruction set on first use, without a lock: have one thread do it.
void choose_instructions() {
  [[maybe_unused]] static const uint64_t kFirstUse = [] {
    static constexpr char kLongInput[1024] = {};  // NOLINT(*-avoid-c-arrays)
    return XXH3_64bits(kLongInput, sizeof(kLongInput));
  }();
}

}  // namespace

uint64_t checksum(std::span<const std::byte> data) {
  choose_instructions();
  return XXH3_64bits(data.data(), data.size());
}

RunningChecksum::RunningChecksum()
    : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  choose_instructions();
  XXH3_64bits_reset(state_.get());
}

void RunningChecksum::add(std::span<const std::byte> data) {
  XXH3_64bits_update(state_.get(), data.data(), data.size());
}

uint64_t RunningChecksum::value() const { return XXH3_64bits_digest(state_.get()); }

}  // namespace overspill
