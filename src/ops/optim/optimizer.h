#pragma once

#include "ops/optim/optimizer_state.h"

// AdamW over flat slices of a parameter, as torch.optim.AdamW computes it.
namespace headrace {

struct AdamWStep {
  int64_t step = 1;  // Counts the updates that were applied, this one included.
  double learning_rate = 0;
  double weight_decay = 0;
  double gradient_scale = 1;  // From clipping.
  uint64_t noise = 0;         // Decides stochastic rounding. It differs for each slice and step.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
};

// Sets the weights to `source`, of any floating type. Where the state has low halves, it sets those
// too. The moments are left alone.
void load_weights(const Tensor& source, const Tensor& weights, const AdamWState& state);

// Rounds a finished fp32 gradient into `out`, and returns the sum of its squares as a double.
Tensor round_gradient(const Tensor& sum, const Tensor& out);

void adamw(const AdamWStep& step, const Tensor& gradient, const Tensor& weights,
           const AdamWState& state);

}  // namespace headrace
