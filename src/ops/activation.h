#pragma once

#include "ops/tensor.h"

namespace headrace {

enum class Activation : uint8_t {
  kSwiGlu,  // silu(gate) * up, where a row of x is the gates and then the ups.
  kGelu,    // The tanh form.
  // gate sigmoid(slope gate) (up + 1), where gates and ups alternate in a row of x. A gate is first
  // held below the limit, and an up within it.
  kClampedSwiGlu,
};

// The constants of the last.
struct Clamping {
  float slope = 1;
  float limit = 0;
};

constexpr int64_t inputs_per_output(Activation kind) { return kind == Activation::kGelu ? 1 : 2; }

Tensor activate(Activation kind, const Tensor& x, Clamping clamping = {});

// Returns the gradient of x, and replaces `d_out` with activate(kind, x).
Tensor activate_backward(Activation kind, const Tensor& x, const Tensor& d_out,
                         Clamping clamping = {});

}  // namespace headrace
