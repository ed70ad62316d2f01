#pragma once

#include "base/slot_index.h"
#include "ops/tensor.h"

namespace headrace {

// Of a contiguous int64 tensor on the host.
inline std::span<const int64_t> indices_in(const Tensor& indices) {
  return {indices.data_ptr<int64_t>(), static_cast<size_t>(indices.numel())};
}

// The rows that some items name, each once, in the order of their first items.
struct DistinctRows {
  explicit DistinctRows(std::span<const int64_t> all) {
    SlotIndex index(std::ssize(all));
    for (int64_t item = 0; item < std::ssize(all); ++item) {
      int32_t& place = index.find(all[item], [&](int32_t at) { return rows[at] == all[item]; });
      if (place == SlotIndex::kAbsent) {
        place = static_cast<int32_t>(rows.size());
        rows.push_back(all[item]);
        last_items.push_back(item);
      }
      last_items[place] = item;
      places.push_back(place);
    }
  }

  std::vector<int64_t> rows;
  std::vector<int64_t> last_items;  // Of each of those.
  std::vector<int64_t> places;      // Each item's among them.
};

}  // namespace headrace
