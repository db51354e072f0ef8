#include "base/checksum.h"

#ifdef OVERSPILL_XXHASH_DISPATCH
#include <xxh_x86dispatch.h>
#else
#include <xxhash.h>
#endif

namespace overspill {

uint64_t checksum(std::span<const std::byte> data) {
  // xxHash picks its instruction set on first use, without a lock: have one thread do it.
  [[maybe_unused]] static const uint64_t kFirstUse = [] {
    static constexpr char kLongInput[1024] = {};  // NOLINT(*-avoid-c-arrays)
    return XXH3_64bits(kLongInput, sizeof(kLongInput));
  }();
  return XXH3_64bits(data.data(), data.size());
}

}  // namespace overspill
