#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace overspill {

// XXH3, 64 bits.
uint64_t checksum(std::span<const std::byte> data);

}  // namespace overspill
