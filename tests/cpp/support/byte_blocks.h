// A block format for tests: 256 signed bytes, then the fp32 scale that they share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "overspill/format.h"

namespace overspill {

inline constexpr Format kByteBlocks{
    .name = "byte_blocks",
    .block_elements = 256,
    .block_bytes = 260,
    .decode =
        [](const std::byte* blocks, const std::byte*, float* values, size_t count) {
          for (; count > 0; count -= 256, blocks += 260) {
            float scale = 0;
            std::memcpy(&scale, blocks + 256, sizeof(scale));
            for (size_t i = 0; i < 256; ++i) *values++ = scale * static_cast<int8_t>(blocks[i]);
          }
        },
    .encode =
        [](const float* values, std::byte* blocks, std::byte*, size_t count, uint32_t) {
          for (; count > 0; count -= 256, blocks += 260, values += 256) {
            float scale = 0;
            for (size_t i = 0; i < 256; ++i) scale = std::max(scale, std::abs(values[i]) / 127);
            for (size_t i = 0; i < 256; ++i) {
              blocks[i] = static_cast<std::byte>(scale == 0 ? 0 : std::lround(values[i] / scale));
            }
            std::memcpy(blocks + 256, &scale, sizeof(scale));
          }
        }};

}  // namespace overspill
