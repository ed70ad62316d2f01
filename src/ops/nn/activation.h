#pragma once

#include "ops/tensor.h"

namespace headrace {

struct CurveShape {
  Curve curve = Curve::kSilu;
  float limit = 1;  // Of Curve::kCap.
};

struct Gated {
  Tensor x;
  Tensor factor;  // May be absent.
};

// out = curve(x) * factor. Returns `out`, which may be x, and is made if absent.
Tensor apply_curve(CurveShape shape, const Gated& in, Tensor out = {});

// Fills `d_in`, and replaces `d_out` with the result of apply_curve.
void curve_backward(CurveShape shape, const Gated& in, const Tensor& d_out, const Gated& d_in);

// Those of an MLP.
enum class Activation : uint8_t {
  kSwiGlu,  // silu(gate) * up, where a row of x is the gates and then the ups.
  kGeGlu,   // Likewise, with GELU.
  kGelu,    // The tanh form.
  // gate sigmoid(slope gate) (up + 1), where gates and ups alternate in a row of x. A gate is first
  // held below the limit, and an up within it.
  kClampedSwiGlu,
  kExactGelu,
  kRelu,
};

// The constants of the clamped SwiGLU.
struct Clamping {
  float slope = 1;
  float limit = 0;
};

constexpr int64_t inputs_per_output(Activation kind) {
  return kind == Activation::kGelu || kind == Activation::kExactGelu || kind == Activation::kRelu
             ? 1
             : 2;
}

Tensor activate(Activation kind, const Tensor& x, Clamping clamping = {});

// Returns the gradient of x, and replaces `d_out` with activate(kind, x).
Tensor activate_backward(Activation kind, const Tensor& x, const Tensor& d_out,
                         Clamping clamping = {});

}  // namespace headrace
