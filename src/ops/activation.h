#pragma once

#include "ops/tensor.h"

namespace headrace {

enum class Activation : uint8_t {
  kSwiGlu,  // silu(gate) * up, where a row of x is the gates and then the ups.
  kGelu,    // The tanh form.
};

constexpr int64_t inputs_per_output(Activation kind) { return kind == Activation::kSwiGlu ? 2 : 1; }

Tensor activate(Activation kind, const Tensor& x);

// Returns the gradient of x, and replaces `d_out` with activate(kind, x).
Tensor activate_backward(Activation kind, const Tensor& x, const Tensor& d_out);

}  // namespace headrace
