#pragma once

#include "ops/linear/typed_product.h"

// The typed product where all types' matrices are one fp32 tensor, [types, blocks, in, out]: each
// has `blocks` blocks along its diagonal. Types are then many and small, so one kernel takes all.
namespace headrace {

// Indices are int32, and trusted.
struct StackedItems {
  int64_t count = 0;
  Tensor runs;     // From runs_of. A stack of one type does without them.
  Tensor gather;   // Absent: item i reads row i.
  Tensor scatter;  // Absent: item i has row i of the result.

  // The same items, from the result's rows to the input's.
  StackedItems reversed() const { return {count, runs, scatter, gather}; }
};

// The segments cut into ItemRuns, as int32 [runs, 3] on the host.
Tensor runs_of(std::span<const Segment> segments);

// y[scatter(i)] = x[gather(i)] W[type(i)], summed where items meet, and on top of y if it `adds`.
// The gradient of x is this with the transposed stack and the reversed items.
void stacked_product(const Tensor& x, const Tensor& weights, const StackedItems& items,
                     const Tensor& y, bool adds = false);

// Adds the gradient of the weights to `d_weights`.
void stacked_weight_gradient(const Tensor& x, const Tensor& d_y, const StackedItems& items,
                             const Tensor& d_weights);

}  // namespace headrace
