#include "store/budget.h"

#include <fmt/format.h>

#include <algorithm>

#include "overspill/error.h"
#include "overspill/file.h"

namespace overspill {
namespace {

constexpr uint64_t kSmallOperandBytes = 4 * kMiB;  // biases and the like, beside two large operands
constexpr uint64_t kLibraryBytes = 24 * kMiB;  // code and buffers that PyTorch touches in a step
constexpr uint64_t kLeastHeapSlackBytes = 2 * kMiB;
constexpr uint64_t kMostHeapSlackBytes = 64 * kMiB;
constexpr uint64_t kWeightsPerAdapters = 8;  // in bytes, at the least
constexpr uint64_t kReadAheadBytes = 128 * kMiB;

uint64_t largest_frame(Demand demand) {
  return round_up(demand.largest_tensor_bytes, kIoAlignment);
}

uint64_t usual_window(Demand demand) {
  const uint64_t operands = demand.cache_bytes > 0 ? 1 : 2;  // a device cache leases one by one
  return operands * largest_frame(demand) + std::min(largest_frame(demand), kSmallOperandBytes);
}

uint64_t minimum_window(Demand demand) {
  return std::max(usual_window(demand), demand.operand_bytes);
}

// Residents leave gaps, and a tied weight's gradient has two partial sums beside the total.
uint64_t with_margin(uint64_t total_bytes, uint64_t largest_tensor_bytes) {
  return total_bytes + 3 * round_up(largest_tensor_bytes, kIoAlignment);
}

// Resident, a frozen weight saves as many bytes as an adapter does, but only the adapter saves
// writes. The adapters' own weights are taken to be as large as their gradients.
uint64_t adapter_bytes_of(Footprint footprint) {
  const auto beside_weights = [&](uint64_t bytes) {
    return bytes - std::min(bytes, footprint.weight_bytes);
  };
  const uint64_t training_bytes = beside_weights(footprint.total_bytes);
  if (training_bytes > footprint.weight_bytes / kWeightsPerAdapters) return 0;
  return training_bytes + beside_weights(footprint.paged_bytes);
}

[[noreturn]] void refuse(uint64_t budget_bytes, Demand demand) {
  const uint64_t minimum = minimum_budget(demand) * demand.local_ranks;
  std::string reason = "the engine's own buffers";
  if (demand.operand_bytes > usual_window(demand) ||
      demand.cache_bytes > least_cache_bytes(demand.largest_tensor_bytes)) {
    reason = fmt::format("one operator that uses {} of paged tensors at once",
                         format_size(std::max(demand.operand_bytes, demand.cache_bytes)));
  } else if (demand.largest_tensor_bytes > 0) {
    reason = fmt::format("a largest tensor of {}", format_size(demand.largest_tensor_bytes));
  }
  if (demand.local_ranks > 1) {
    reason += fmt::format(" on each of this machine's {} ranks", demand.local_ranks);
  }
  throw ConfigError(fmt::format(
      "The memory budget is too small: set `memory` to at least {}MiB ({} bytes). That is the "
      "minimum for {}, and it is now {}.",
      minimum / kMiB, minimum, reason, format_size(budget_bytes * demand.local_ranks)));
}

}  // namespace

uint64_t least_cache_bytes(uint64_t largest_tensor_bytes) {
  return usual_window({.largest_tensor_bytes = largest_tensor_bytes}) + kMiB;
}

uint64_t minimum_budget(Demand demand) {
  return round_up(
      kMinStagingBytes + minimum_window(demand) + largest_frame(demand) + demand.cache_bytes, kMiB);
}

Layout divide_budget(uint64_t budget_bytes, Demand demand, Footprint footprint) {
  if (budget_bytes < minimum_budget(demand)) refuse(budget_bytes, demand);
  uint64_t spare = budget_bytes - minimum_budget(demand);
  const auto take = [&spare](uint64_t share, uint64_t most, uint64_t unit) {
    const uint64_t taken = round_down(std::min(share, most), unit);
    spare -= taken;
    return taken;
  };
  take(spare / 4 * 3, kLibraryBytes, 1);
  Layout layout;
  if (demand.cache_bytes > 0) {
    layout.cache_bytes =
        demand.cache_bytes + take(spare / 2, largest_frame(demand) + kReadAheadBytes / 4, 1);
  }
  // Buffers overlap I/O but do not reduce it, so a class of tensors that fits whole gets the spare
  // memory first. Tensors are made and freed in any order, and the slack covers the gaps.
  uint64_t kept_bytes = 0;
  for (const uint64_t bytes :
       {footprint.weight_bytes, footprint.paged_bytes, footprint.total_bytes}) {
    const uint64_t with_slack = bytes + std::min(bytes / 16, largest_frame(demand));
    if (with_slack <= spare / 8 * 7) kept_bytes = with_slack;
  }
  spare -= kept_bytes;

  // A freed gradient may linger in the heap beside the next one.
  const uint64_t heap_bytes = take(spare / 4, largest_frame(demand) + kMostHeapSlackBytes, 1);

  layout.heap_slack_bytes = std::clamp(heap_bytes / 2, kLeastHeapSlackBytes, kMostHeapSlackBytes);
  layout.staging_bytes =
      kMinStagingBytes + take(spare / 3, kMaxStagingBytes - kMinStagingBytes, kMaxChunkBytes);
  const uint64_t window = minimum_window(demand);
  layout.window_bytes =
      window + take(spare / 2, kReadAheadBytes - std::min(kReadAheadBytes, window), kIoAlignment);
  const uint64_t wished = std::max(footprint.wished_window_bytes, layout.window_bytes);
  layout.window_bytes += take(spare, wished - layout.window_bytes, kIoAlignment);
  layout.resident_bytes = round_down(kept_bytes + spare, kIoAlignment);
  if (kept_bytes == 0)
    layout.adapter_bytes = std::min(layout.resident_bytes, adapter_bytes_of(footprint));
  return layout;
}

uint64_t disk_bytes_for(uint64_t total_bytes, const Layout& layout, uint64_t largest_tensor_bytes,
                        uint64_t borrowed_bytes) {
  const uint64_t most_bytes = with_margin(total_bytes, largest_tensor_bytes);
  const uint64_t disk_bytes = most_bytes - std::min(most_bytes, layout.resident_bytes);
  // Borrowed weights may fill the resident room.
  const uint64_t own_bytes = total_bytes - std::min(total_bytes, borrowed_bytes);
  return borrowed_bytes == 0 ? disk_bytes : std::min(disk_bytes, own_bytes);
}

uint64_t spare_bytes_beside(uint64_t total_bytes, const Layout& layout,
                            uint64_t largest_tensor_bytes) {
  const uint64_t most_bytes = with_margin(total_bytes, largest_tensor_bytes);
  return layout.resident_bytes - std::min(most_bytes, layout.resident_bytes);
}

}  // namespace overspill
