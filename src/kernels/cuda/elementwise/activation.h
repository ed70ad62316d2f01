#pragma once

#include "kernels/cuda/access.h"

// The backward pass also writes the forward result, as on the CPU.
namespace headrace::cuda {

__device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

HEADRACE_ANYWHERE Vectors rows_of(const Matrix& matrix) { return {matrix.rows, 1, matrix.cols}; }

struct OnCurve {
  float value;
  float slope;
};

// tanh(z) is written as 2 sigmoid(2z) - 1.
__device__ __forceinline__ OnCurve on_curve(Curve curve, float limit, float x) {
  if (curve == Curve::kExactGelu) {
    const float below = erfcf(-0.70710678F * x) / 2;
    return {x * below, below + x * kNormalDensity * expf(-x * x / 2)};
  }
  if (curve == Curve::kRelu) return {x < 0 ? 0 : x, x > 0 ? 1.0F : 0.0F};
  if (curve == Curve::kGelu) {
    const float open = sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
    return {x * open, x * open * (1 - open) * (kGeluLinear + 3 * kGeluCubic * x * x) + open};
  }
  const float open = sigmoid(curve == Curve::kCap ? x * (2 / limit) : x);
  if (curve == Curve::kSilu) return {x * open, x * open * (1 - open) + open};
  if (curve == Curve::kSigmoid) return {open, open * (1 - open)};
  return {(2 * open - 1) * limit, 4 * open * (1 - open)};
}

__global__ void __launch_bounds__(kThreads) activate_kernel(ActivationArgs args) {
  const auto [place, first, length] = share_of(rows_of(args.out), this_thread());
  if (length == 0) return;
  const Run x = load(args.x, place, length);
  const Run factors = load(args.factor, place, length);
  const Run d_y = load(args.d_out, place, length);
  Run out;
  Run d_x;
  Run d_factors;
  HEADRACE_EACH_OF_RUN(i) {
    const OnCurve point = on_curve(args.curve, args.limit, x[i]);
    const float factor = args.factor.data != nullptr ? factors[i] : 1;
    out[i] = point.value * factor;
    d_x[i] = d_y[i] * factor * point.slope;
    d_factors[i] = d_y[i] * point.value;
  }
  store(args.out, place, out, length);
  if (args.d_x.data != nullptr) store(args.d_x, place, d_x, length);
  if (args.d_factor.data != nullptr) store(args.d_factor, place, d_factors, length);
}

inline void activate(const ActivationArgs& args) {
  launch(activate_kernel, blocks_for_runs(rows_of(args.out)), args);
}

}  // namespace headrace::cuda
