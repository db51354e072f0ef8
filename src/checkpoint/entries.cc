#include "checkpoint/entries.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <string_view>

#include "overspill/error.h"

namespace overspill {

void check_entries(const std::vector<Entry>& entries) {
  std::set<std::string_view> names;
  for (const Entry& entry : entries) {
    if (!names.insert(entry.name).second || entry.name.starts_with("padding/") ||
        entry.name == "__metadata__") {
      throw CheckpointError(fmt::format("The name {} is taken. Rename that tensor.", entry.name));
    }
    if (const auto [begin, end] = entry.elements(); begin > end || end > entry.info.count()) {
      throw CheckpointError(fmt::format("{} has no elements {} to {}. Give a range within its {}.",
                                        entry.name, begin, end, entry.info.count()));
    }
    if (std::visit([](const auto& source) { return source == nullptr; }, entry.source)) {
      throw CheckpointError(
          fmt::format("{} has no source. Give it a tensor or a producer.", entry.name));
    }
    const auto* tensor = std::get_if<TensorRef>(&entry.source);
    if (tensor != nullptr && (*tensor)->size_bytes() != entry.size_bytes()) {
      throw CheckpointError(fmt::format("{} is not of the size that its {} says.", entry.name,
                                        entry.range ? "range" : "shape"));
    }
  }
}

void sort_by_width(std::vector<const Entry*>& entries) {
  std::ranges::sort(entries, {}, [](const Entry* entry) {
    return std::pair(~entry->info.element_bytes(), entry);
  });
}

FileLayout lay_out(std::span<const Entry* const> entries, bool aligned) {
  std::vector<NamedTensor> tensors;
  tensors.reserve(entries.size());
  for (const Entry* entry : entries) {
    TensorInfo& info = tensors.emplace_back(NamedTensor{entry->name, entry->info}).info;
    const auto [begin, end] = entry->elements();
    if (end - begin != info.count()) info.shape = {end - begin};
  }
  return lay_out(tensors, aligned);
}

}  // namespace overspill
