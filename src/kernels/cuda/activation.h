#pragma once

#include "kernels/cuda/access.h"

// The backward pass also writes the forward result, as on the CPU.
namespace headrace::cuda {

__device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

HEADRACE_ANYWHERE Vectors rows_of(const Matrix& matrix) { return {matrix.rows, 1, matrix.cols}; }

__global__ void __launch_bounds__(kThreads) swiglu_kernel(ActivationArgs args) {
  const auto [place, first, length] = share_of(rows_of(args.out), this_thread());
  if (length == 0) return;
  const Run gate = load(args.x, place, length);
  const Run up = load(args.x, place + args.out.cols, length);
  const Run d_y = load(args.d_out, place, length);
  Run out;
  Run d_gate;
  Run d_up;
  HEADRACE_EACH_OF_RUN(i) {
    const float open = sigmoid(gate[i]);
    const float silu = gate[i] * open;
    out[i] = silu * up[i];
    d_gate[i] = d_y[i] * up[i] * (silu * (1 - open) + open);
    d_up[i] = d_y[i] * silu;
  }
  store(args.out, place, out, length);
  if (args.d_x.data == nullptr) return;
  store(args.d_x, place, d_gate, length);
  store(args.d_x, place + args.out.cols, d_up, length);
}

// The tanh form, with (1 + tanh(z)) / 2 written as sigmoid(2z).
__global__ void __launch_bounds__(kThreads) gelu_kernel(ActivationArgs args) {
  const auto [place, first, length] = share_of(rows_of(args.out), this_thread());
  if (length == 0) return;
  const Run x = load(args.x, place, length);
  Run d_x = load(args.d_out, place, length);
  Run out;
  HEADRACE_EACH_OF_RUN(i) {
    const float square = x[i] * x[i];
    const float open = sigmoid(x[i] * (kGeluLinear + kGeluCubic * square));
    out[i] = x[i] * open;
    d_x[i] *= out[i] * (1 - open) * (kGeluLinear + 3 * kGeluCubic * square) + open;
  }
  store(args.out, place, out, length);
  if (args.d_x.data != nullptr) store(args.d_x, place, d_x, length);
}

inline void swiglu(const ActivationArgs& args) {
  launch(swiglu_kernel, blocks_for_runs(rows_of(args.out)), args);
}

inline void gelu(const ActivationArgs& args) {
  launch(gelu_kernel, blocks_for_runs(rows_of(args.out)), args);
}

}  // namespace headrace::cuda
