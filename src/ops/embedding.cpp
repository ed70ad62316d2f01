#include "ops/embedding.h"

#include <ATen/core/List.h>

#include <algorithm>
#include <numeric>

namespace headrace {

Lookup::Lookup(std::span<const int64_t> ids, c10::Device device) {
  std::vector<int64_t> rows(ids.size());
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::stable_sort(rows, {}, [&](int64_t row) { return ids[row]; });
  std::vector<int64_t> sorted(ids.size());
  std::ranges::transform(rows, sorted.begin(), [&](int64_t row) { return ids[row]; });
  sorted_.assign(sorted.begin(), sorted.end());
  all_ = {to_tensor(rows, device), to_tensor(sorted, device)};
}

Lookup::Range Lookup::between(int64_t low, int64_t high) const {
  const int64_t begin = std::ranges::lower_bound(sorted_, low) - sorted_.begin();
  const int64_t end = std::ranges::lower_bound(sorted_, high) - sorted_.begin();
  return {all_.rows.slice(0, begin, end), all_.ids.slice(0, begin, end)};
}

void embed(const TableTile& tile, const Lookup& lookup, const Tensor& out) {
  const auto [rows, ids] = lookup.between(tile.first_id, tile.first_id + tile.weight.rows());
  const Tensor& table = tile.weight.value;
  const Tensor own = ids.sub(tile.first_id);
  if (!tile.weight.in_strips) {
    out.index_copy_(0, rows, table.index_select(0, own));
    return;
  }
  const c10::List<std::optional<Tensor>> places(
      {own.floor_divide(kStripColumns), own.remainder(kStripColumns)});
  out.index_copy_(0, rows,
                  table.transpose(1, 2).index(places).flatten(1).narrow(1, 0, out.size(1)));
}

void embed_backward(const TableTile& tile, const Lookup& lookup, const Tensor& d_out,
                    std::optional<int64_t> frozen_id) {
  if (tile.weight.gradient == nullptr) return;
  const Tensor& sum = tile.weight.gradient->for_adding();
  const int64_t end = tile.first_id + sum.size(0);
  const auto add = [&](int64_t low, int64_t high) {
    const auto [rows, ids] = lookup.between(std::max(low, tile.first_id), std::min(high, end));
    if (rows.numel() == 0) return;
    sum.index_add_(0, ids.sub(tile.first_id), d_out.index_select(0, rows).to(at::kFloat));
  };
  add(0, frozen_id.value_or(end));
  add(frozen_id.value_or(end) + 1, end);
}

}  // namespace headrace
