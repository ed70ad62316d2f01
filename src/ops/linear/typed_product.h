#pragma once

#include <functional>

#include "ops/linear/weight.h"
#include "ops/operation.h"

// Y[scatter(i)] += scale(i) (X[gather(i)] W[type(i)]^T + bias[type(i)]), over items i that are
// sorted by type. An item is a token's visit to an expert, or an edge of a graph.
namespace headrace {

// The items from `begin` up to `end`, which have one type. It is never empty.
struct Segment {
  int32_t type = 0;
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  // Absent if `all` is.
  Tensor of(const Tensor& all) const { return all.defined() ? all.narrow(0, begin, size()) : all; }
};

struct SortedItems {
  std::vector<int64_t> order;  // For each place, the item's index before sorting.
  std::vector<Segment> segments;
};

// Items of one type keep their order.
SortedItems sort_by_type(std::span<const int32_t> types, int32_t type_count);

// Each is a contiguous vector with a value for each item, and may be absent.
struct RowMap {
  Tensor gather;   // int64. Absent: item i reads row i.
  Tensor scatter;  // int64. Absent: item i overwrites row i.
  Tensor scales;   // fp32

  RowMap of(const Segment& items) const {
    return {items.of(gather), items.of(scatter), items.of(scales)};
  }
};

// The product without its weights. `out` may have another type than `x`. A CPU adds to each row in
// the order of the items.
void move_rows(const Tensor& x, const RowMap& map, const Tensor& out);

using TypedWeights = std::function<Affine(int32_t type)>;

// Items that are in no segment are left out, so a product may be made a few types at a time. With
// `scatter`, the result is fp32.
void typed_product(const Tensor& x, std::span<const Segment> segments, const RowMap& map,
                   const TypedWeights& weights, const Tensor& out);

// Adds to the weights' sinks. With `gather` it adds to the fp32 `d_x`, and else overwrites its
// rows. With `scales` it fills `d_scales`.
void typed_product_backward(const Tensor& x, std::span<const Segment> segments, const RowMap& map,
                            const TypedWeights& weights, const Tensor& d_out, const Tensor& d_x,
                            const Tensor& d_scales = {});

// The temporaries of each, where no segment has more than `items`, with weights of [out, in].
int64_t typed_product_workspace_bytes(int64_t items, int64_t out, int64_t in, const Method& method);
int64_t typed_backward_workspace_bytes(int64_t items, int64_t out, int64_t in,
                                       const Method& method);

}  // namespace headrace
