#include "engine/checked_update.h"

#include <algorithm>

namespace overspill {

void update_and_check(const UpdateRule& rule, std::span<CheckedArray> arrays) {
  const CheckedArray& weight = arrays.front();
  const size_t total = weight.data.size() / element_bytes(weight.type);
  const size_t first_moment = remainder_type(weight.type) ? 2 : 1;
  const bool checked =
      std::ranges::any_of(arrays, [](const auto& array) { return array.before || array.after; });
  const size_t stride = checked ? kTileElements : total;

  for (size_t first = 0; first < total; first += stride) {
    const size_t count = std::min(stride, total - first);
    const auto tile_of = [&](const CheckedArray& array) {
      const size_t width = element_bytes(array.type);
      return array.data.subspan(first * width, count * width);
    };
    UpdateArrays tile{.weight_type = weight.type,
                      .gradient_type = arrays.back().type,
                      .count = count,
                      .weight = tile_of(weight).data(),
                      .remainder = first_moment == 2 ? tile_of(arrays[1]).data() : nullptr,
                      .gradient = tile_of(arrays.back()).data(),
                      .prefetch = checked};
    for (size_t i = first_moment; i + 1 < arrays.size(); ++i) {
      tile.moments.at(i - first_moment) = tile_of(arrays[i]).data();
    }
    for (CheckedArray& array : arrays) {
      if (array.before) array.before->add(tile_of(array));
    }
    apply_update(rule, tile);
    for (CheckedArray& array : arrays) {
      if (array.after) array.after->add(tile_of(array));
    }
  }
}

}  // namespace overspill
