#pragma once

#include "ops/tensor.h"

// Cross-entropy over a vocabulary that comes in tiles, so that a row of logits need never exist
// whole. One sweep over the tiles gathers each row's totals, and a second gives the gradient.
namespace headrace {

// The largest logit, the sum of exp(logit - largest), and the target's logit.
inline constexpr int64_t kSoftmaxTotals = 3;

struct LogitTile {
  Tensor logits;  // fp32 [rows, tile]
  int64_t first_id = 0;
  float cap = 0;  // If the logits came through Curve::kCap, its limit. The gradient is from before.
};

// `totals` is fp32 [rows, kSoftmaxTotals]. The tile at id 0 comes first, and starts them afresh.
void add_to_softmax_totals(const LogitTile& tile, const Tensor& targets, const Tensor& totals);

// From the totals of all tiles, the rows' losses as doubles.
Tensor losses_of(const Tensor& totals);

// The gradient of `scale` times their sum. It takes the place of the logits in their memory.
Tensor softmax_gradient(const LogitTile& tile, const Tensor& targets, const Tensor& totals,
                        at::ScalarType type, float scale);

}  // namespace headrace
