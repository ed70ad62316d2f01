#include "ops/linear/embedding.h"

#include <ATen/core/List.h>

#include <algorithm>
#include <numeric>

#include "ops/linear/quantised.h"
#include "ops/row_copy.h"

namespace headrace {
namespace {

// Panels pad them.
Tensor rows_of(const Weight& table, const Tensor& indices) {
  if (table.quantised) return widened(table, indices);
  if (!table.in_panels) return table.value.index_select(0, indices);
  const c10::List<std::optional<Tensor>> places(
      {indices.floor_divide(kPanelColumns), indices.remainder(kPanelColumns)});
  return table.value.transpose(1, 2).index(places).flatten(1);
}

float scale_for(const TableTile& tile, const Tensor& rows) {
  return rows.scalar_type() == at::kFloat ? tile.scale
                                          : static_cast<float>(at::BFloat16(tile.scale));
}

}  // namespace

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
  const Tensor picks = ids.sub(tile.first_id);
  if (tile.weight.quantised || tile.weight.in_panels) {
    copy_rows(rows_of(tile.weight, picks).narrow(1, 0, out.size(1)), {}, out, rows);
  } else {
    copy_rows(tile.weight.value, picks, out, rows);
  }
  for (const Adaptation& adaptation : adaptations_of(tile.weight)) {
    for (const RowRun& run : adaptation.runs) {
      const int64_t first_id = tile.first_id + run.row;
      const auto [own_rows, own_ids] = lookup.between(first_id, first_id + run.count);
      if (own_rows.numel() == 0) continue;
      Tensor values = rows_of(adaptation.replacements, own_ids.add(run.place - first_id));
      if (const Reach& reach = adaptation.reach; !reach.covers(out)) {
        const Tensor reached = own_rows.ge(reach.begin).logical_and_(own_rows.lt(reach.end));
        values = values.where(reached.unsqueeze(1), out.index_select(0, own_rows));
      }
      out.index_copy_(0, own_rows, values);
    }
  }
  if (tile.scale != 1) {
    out.index_copy_(0, rows, out.index_select(0, rows).mul_(scale_for(tile, out)));
  }
}

void embed_backward(const TableTile& tile, const Lookup& lookup, const Tensor& d_out,
                    std::optional<int64_t> frozen_id) {
  // `sum` has a row for each id from `first_id` on.
  const auto add_to = [&](const Tensor& sum, int64_t first_id) {
    const int64_t end = first_id + sum.size(0);
    const auto add = [&](int64_t low, int64_t high) {
      const auto [rows, ids] = lookup.between(std::max(low, first_id), std::min(high, end));
      if (rows.numel() == 0) return;
      sum.index_add_(0, ids.sub(first_id), d_out.index_select(0, rows).to(at::kFloat),
                     scale_for(tile, d_out));
    };
    add(0, frozen_id.value_or(end));
    add(frozen_id.value_or(end) + 1, end);
  };
  if (GradientSink* sink = tile.weight.gradient) add_to(sink->for_adding(), tile.first_id);
  for (const Adaptation& adaptation : adaptations_of(tile.weight)) {
    GradientSink* sink = adaptation.replacements.gradient;
    if (sink == nullptr) continue;
    for (const RowRun& run : adaptation.runs) {
      add_to(sink->for_adding().narrow(0, run.place, run.count), tile.first_id + run.row);
    }
  }
}

}  // namespace headrace
