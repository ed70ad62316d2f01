#pragma once

#include "ops/tensor.h"

// AdamW over flat slices of a parameter, as torch.optim.AdamW computes it.
//
// A bf16 weight stands for an exact fp32 master: weight = (bits + threshold) >> 16, and the low
// half of the bits is kept. The threshold is a hash of the weight's position in its slice, so it
// can be undone. With one threshold for all, weights from a bf16 file would all stand still until
// their masters had moved half a step, and training would run on stale weights. Spread thresholds
// make the weights follow the masters on average, from the first update and into the export.
namespace headrace {

struct AdamWState {
  Tensor first_moment;
  Tensor second_moment;
  Tensor low;  // int16, beside bf16 weights only.
};

struct AdamWStep {
  int64_t step = 1;  // Counts the updates that were applied, this one included.
  double learning_rate = 0;
  double weight_decay = 0;
  double gradient_scale = 1;  // From clipping.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
};

// For each weight.
constexpr int64_t adamw_state_bytes(DType precision) { return precision == DType::kF32 ? 8 : 10; }

// The state of a slice is one buffer: its first moments, its second moments, then its low halves.
AdamWState view_adamw_state(std::span<std::byte> bytes, DType precision);

// Sets the master to `source`, of any floating type, and the moments to zero.
void start_adamw(const Tensor& source, const Tensor& weights, const AdamWState& state);

Tensor master_weights(const Tensor& weights, const AdamWState& state);

// Rounds a finished fp32 gradient into `out`, and returns the sum of its squares.
double round_gradient(const Tensor& sum, const Tensor& out);

void adamw(const AdamWStep& step, const Tensor& gradient, const Tensor& weights,
           const AdamWState& state);

}  // namespace headrace
