#include "store/device_budget.h"

#include <fmt/format.h>

#include <algorithm>

#include "overspill/error.h"
#include "overspill/size.h"
#include "store/budget.h"

namespace overspill {

Areas divide_device_budget(uint64_t budget_bytes, uint64_t largest_tensor_bytes,
                           uint64_t operand_bytes) {
  constexpr uint64_t kMostReadAheadBytes = 512 * kMiB;
  const uint64_t usual = least_cache_bytes(largest_tensor_bytes);
  const uint64_t least = std::max(usual, operand_bytes);
  if (budget_bytes < least) {
    const uint64_t mebibytes = (least + kMiB - 1) / kMiB;
    throw ConfigError(fmt::format(
        "The GPU's budget is too small: set `device_memory` to at least {}MiB ({} bytes). That is "
        "the minimum for {}, and it is now {}.",
        mebibytes, mebibytes * kMiB,
        operand_bytes > usual
            ? fmt::format("one operator that uses {} of paged tensors", format_size(operand_bytes))
            : fmt::format("a largest tensor of {}", format_size(largest_tensor_bytes)),
        format_size(budget_bytes)));
  }
  const uint64_t spare = budget_bytes - least;
  // The window takes the first spare room, for up to four large tensors, to overlap copies.
  const uint64_t for_copies = std::min(spare, 4 * largest_tensor_bytes);
  const uint64_t window =
      least + for_copies + std::min((spare - for_copies) / 32, kMostReadAheadBytes);
  return {.window_bytes = window, .resident_bytes = budget_bytes - window};
}

BytesByKind share_device(uint64_t resident_bytes, BytesByKind needs) {
  using enum Kind;
  const auto need_of = [&](Kind kind) -> uint64_t& { return needs.at(static_cast<size_t>(kind)); };
  // A carry is used by each micro-batch, and state once a step.
  std::array order{kFrozen, kTrained, kGradient, kCarry, kState};
  if (need_of(kTrained) <= need_of(kFrozen) / 4) std::ranges::rotate(order, order.begin() + 1);
  for (const Kind kind : order) {
    need_of(kind) = std::min(need_of(kind), resident_bytes);
    resident_bytes -= need_of(kind);
  }
  return needs;
}

}  // namespace overspill
