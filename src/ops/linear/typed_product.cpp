#include "ops/linear/typed_product.h"

#include <numeric>

#include "base/error.h"
#include "ops/kernel_choice.h"
#include "ops/linear/linear.h"

namespace headrace {
namespace {

// A segment's rows of `all`, through indices that are by item, if there are any.
Tensor rows_by(const Tensor& all, const Tensor& indices, const Segment& segment) {
  if (!indices.defined()) return segment.of(all);
  Tensor rows = all.new_empty({segment.size(), all.size(1)});
  move_rows(all, {.gather = segment.of(indices)}, rows);
  return rows;
}

}  // namespace

SortedItems sort_by_type(std::span<const int32_t> types, int32_t type_count) {
  std::vector<int64_t> starts(type_count + 1);
  for (const int32_t type : types) {
    HEADRACE_CHECK(type >= 0 && type < type_count, "sort_by_type: {} is not one of {} types", type,
                   type_count);
    ++starts[type + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  SortedItems sorted{std::vector<int64_t>(types.size())};
  for (int32_t type = 0; type < type_count; ++type) {
    if (starts[type] == starts[type + 1]) continue;
    sorted.segments.push_back({type, starts[type], starts[type + 1]});
  }
  for (int64_t item = 0; item < std::ssize(types); ++item) {
    sorted.order[starts[types[item]]++] = item;
  }
  return sorted;
}

void move_rows(const Tensor& x, const RowMap& map, const Tensor& out) {
  const int64_t items = (map.gather.defined() ? map.gather : x).size(0);
  expect_rows("move_rows", "x", x, x.size(0), out.size(1));
  expect_rows("move_rows", "the result", out, out.size(0), x.size(1));
  expect_indices("move_rows", map.gather, items, x.size(0));
  expect_indices("move_rows", map.scatter, items, out.size(0));
  HEADRACE_CHECK(
      !map.scales.defined() || (map.scales.numel() == items && map.scales.is_contiguous()),
      "move_rows: expected a scale for each of {} items", items);
  const Kernels* kernels =
      kernels_for(Operation::kExperts, {x, out, map.gather, map.scatter, map.scales});
  if (kernels != nullptr && kernels->move_rows != nullptr) {
    kernels->move_rows({to_matrix(x), to_matrix(out), items, data_or_null<int64_t>(map.gather),
                        data_or_null<int64_t>(map.scatter), data_or_null<float>(map.scales)});
    return;
  }
  Tensor rows = map.gather.defined() ? x.index_select(0, map.gather) : x;
  if (map.scales.defined()) rows = rows.mul(map.scales.unsqueeze(1));
  map.scatter.defined() ? out.index_add_(0, map.scatter, rows.to(out.scalar_type()))
                        : out.copy_(rows);
}

void typed_product(const Tensor& x, std::span<const Segment> segments, const RowMap& map,
                   const TypedWeights& weights, const Tensor& out) {
  for (const Segment& segment : segments) {
    const Tensor rows = rows_by(x, map.gather, segment);
    if (!map.scatter.defined() && !map.scales.defined()) {
      linear(rows, weights(segment.type), segment.of(out));
      continue;
    }
    const Tensor product = new_rows(rows, out.size(1), DType::kF32);
    linear(rows, weights(segment.type), product);
    move_rows(product, {{}, segment.of(map.scatter), segment.of(map.scales)},
              map.scatter.defined() ? out : segment.of(out));
  }
}

void typed_product_backward(const Tensor& x, std::span<const Segment> segments, const RowMap& map,
                            const TypedWeights& weights, const Tensor& d_out, const Tensor& d_x,
                            const Tensor& d_scales) {
  for (const Segment& segment : segments) {
    const Affine affine = weights(segment.type);
    const RowMap own = map.of(segment);
    const Tensor rows = rows_by(x, map.gather, segment);
    const Tensor d_product = rows_by(d_out, map.scatter, segment);
    const Tensor d_rows = new_rows(rows, rows.size(1), DType::kF32);
    const LinearBackward unscaled(d_product, affine);
    unscaled.to_input(d_rows);
    move_rows(d_rows, {{}, own.gather, own.scales}, own.gather.defined() ? d_x : segment.of(d_x));
    if (!own.scales.defined()) {
      unscaled.to_weights(rows);
      continue;
    }
    // d (x W^T + bias) is (d W) x + d bias, so the product is neither kept nor made again.
    const Tensor dots = segment.of(d_scales).unsqueeze(1).copy_(d_rows.mul_(rows).sum(1, true));
    if (affine.bias.value.defined()) {
      linear(d_product, {{affine.bias.value.unsqueeze(0)}}, dots, dots);
    }
    const Tensor scaled = new_rows(d_product, d_product.size(1));
    move_rows(d_product, {.scales = own.scales}, scaled);
    LinearBackward(scaled, affine).to_weights(rows);
  }
}

int64_t typed_product_workspace_bytes(int64_t items, int64_t out, int64_t in,
                                      const Method& method) {
  const int64_t moving = method.on_gpu || method.references ? items * std::max(out, in) * 8 : 0;
  return items * (in * size_of(method.precision) + out * 4) +
         std::max({moving, linear_workspace_bytes(items, out, in, method),
                   linear_workspace_bytes(items, in, out, method)});
}

int64_t typed_backward_workspace_bytes(int64_t items, int64_t out, int64_t in,
                                       const Method& method) {
  // Also the gradient of the rows with the copies that its product with them takes, and a scaled
  // one.
  return typed_product_workspace_bytes(items, out, in, method) +
         items * (in * 8 + out * size_of(method.precision) + 8);
}

}  // namespace headrace
