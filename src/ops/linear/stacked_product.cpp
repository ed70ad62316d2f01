#include "ops/linear/stacked_product.h"

#include "base/error.h"
#include "base/sizes.h"
#include "ops/kernel_choice.h"
#include "ops/linear/product.h"

namespace headrace {
namespace {

// One large matrix is better served by the packed product, and any one on a GPU by cuBLAS.
bool is_one_product(const Tensor& weights, const StackedItems& items) {
  constexpr int64_t kLargeValues = 16 * kKiB;
  return weights.size(0) * weights.size(1) == 1 && !items.gather.defined() &&
         !items.scatter.defined() && (!weights.is_cpu() || weights.numel() > kLargeValues);
}

void check_stacked(const Tensor& x, const Tensor& weights, const StackedItems& items,
                   const Tensor& y) {
  HEADRACE_CHECK(weights.dim() == 4 && weights.scalar_type() == at::kFloat &&
                     (weights.size(0) == 1 || items.runs.defined()),
                 "stacked_product: expected fp32 [types, blocks, in, out] and runs, got {}",
                 c10::str(weights.sizes()));
  for (const auto& [rows, indices, dim] :
       {std::tuple{x, items.gather, 2}, std::tuple{y, items.scatter, 3}}) {
    expect_rows("stacked_product", "rows", rows, indices.defined() ? rows.size(0) : items.count,
                weights.size(1) * weights.size(dim), at::kFloat);
    HEADRACE_CHECK(!indices.defined() || indices.numel() == items.count,
                   "stacked_product: expected an index for each of {} items", items.count);
  }
}

Tensor runs_for(const Tensor& weights, const StackedItems& items) {
  if (weights.size(0) > 1) return items.runs;
  const Segment all{0, 0, items.count};
  return runs_of({&all, 1}).to(weights.device());
}

StackedArgs stacked_args(const Tensor& x, const Tensor& weights, const StackedItems& items,
                         const Tensor& runs, const Tensor& y) {
  const auto stride = [&](int dim) { return weights.size(dim) == 1 ? 1 : weights.stride(dim); };
  HEADRACE_CHECK(stride(2) == 1 || stride(3) == 1,
                 "stacked_product: expected contiguous rows or columns, got strides {}",
                 c10::str(weights.strides()));
  return {to_indexed_rows(x, items.gather),
          to_indexed_rows(y, items.scatter),
          {weights.data_ptr<float>(), weights.size(1), weights.size(2), weights.size(3),
           weights.stride(0), weights.stride(1), stride(2), stride(3)},
          static_cast<const ItemRun*>(runs.data_ptr()),
          runs.size(0)};
}

// For the references. It waits for the device.
std::vector<Segment> segments_in(const Tensor& runs) {
  const Tensor on_host = runs.cpu();
  std::vector<Segment> segments;
  for (const ItemRun& run : std::span(static_cast<ItemRun*>(on_host.data_ptr()), runs.size(0))) {
    segments.push_back({run.type, run.begin, run.end});
  }
  return segments;
}

// [blocks, items, width of a block]
Tensor rows_by_block(const Tensor& rows, const Tensor& indices, const Segment& run,
                     int64_t blocks) {
  const Tensor own = indices.defined() ? rows.index_select(0, run.of(indices)) : run.of(rows);
  return own.unflatten(1, {blocks, -1}).transpose(0, 1);
}

}  // namespace

Tensor runs_of(std::span<const Segment> segments) {
  std::vector<int32_t> values;
  for (const Segment& segment : segments) {
    for (int64_t begin = segment.begin; begin < segment.end; begin += kMaxRunItems) {
      values.insert(values.end(),
                    {segment.type, static_cast<int32_t>(begin),
                     static_cast<int32_t>(std::min(begin + kMaxRunItems, segment.end))});
    }
  }
  return to_int32(values, c10::kCPU).view({std::ssize(values) / 3, 3});
}

void stacked_product(const Tensor& x, const Tensor& weights, const StackedItems& items,
                     const Tensor& y, bool adds) {
  check_stacked(x, weights, items, y);
  if (items.scatter.defined() && !std::exchange(adds, true)) y.zero_();
  if (items.count == 0) return;
  if (is_one_product(weights, items)) {
    multiply(x, weights[0][0], y, adds ? y : Tensor());
    return;
  }
  const Tensor runs = runs_for(weights, items);
  if (const Kernels* kernels = kernels_for(Operation::kStackedProduct,
                                           {x, weights, y, runs, items.gather, items.scatter})) {
    StackedArgs args = stacked_args(x, weights, items, runs, y);
    args.adds = adds;
    kernels->stacked_product(args);
    return;
  }
  for (const Segment& run : segments_in(runs)) {
    const Tensor rows = rows_by_block(x, items.gather, run, weights.size(1));
    const Tensor product = rows.bmm(weights[run.type]).transpose(0, 1).flatten(1);
    if (items.scatter.defined()) {
      y.index_add_(0, run.of(items.scatter).to(at::kLong), product);
    } else {
      adds ? run.of(y).add_(product) : run.of(y).copy_(product);
    }
  }
}

// Each run is summed by itself, so no type is too large for one thread or one block of a GPU.
void stacked_weight_gradient(const Tensor& x, const Tensor& d_y, const StackedItems& items,
                             const Tensor& d_weights) {
  check_stacked(x, d_weights, items, d_y);
  if (items.count == 0) return;
  if (is_one_product(d_weights, items)) {
    const Tensor sum = d_weights[0][0];
    sum.stride(1) == 1 ? multiply(x.t(), d_y, sum, sum) : multiply(d_y.t(), x, sum.t(), sum.t());
    return;
  }
  const Tensor runs = runs_for(d_weights, items);
  const int64_t blocks = d_weights.size(1);
  const Tensor of_runs = x.new_empty({runs.size(0), blocks, d_weights.size(2), d_weights.size(3)});
  if (const Kernels* kernels = kernels_for(
          Operation::kStackedProduct, {x, d_weights, d_y, runs, items.gather, items.scatter})) {
    kernels->stacked_gradient(stacked_args(x, of_runs, items, runs, d_y));
  } else {
    for (int64_t index = 0; const Segment& run : segments_in(runs)) {
      of_runs[index++].copy_(rows_by_block(x, items.gather, run, blocks)
                                 .mT()
                                 .bmm(rows_by_block(d_y, items.scatter, run, blocks)));
    }
  }
  d_weights.index_add_(0, runs.select(1, 0).contiguous(), of_runs);
}

}  // namespace headrace
