#pragma once

#include "kernels/cuda/access.h"

// A product of up to kGpuFewRows rows, which only waits for its weights. A warp takes one column,
// and reads its weights once, several runs at a time. The bias and the residual are added here, so
// it is one launch where cuBLAS takes three. More rows need tensor cores, and go to cuBLAS.
namespace headrace::cuda {

// `weights` is [columns, depth].
__global__ void __launch_bounds__(kThreads) few_rows_kernel(GemmArgs args, Matrix weights) {
  constexpr int kRunsInFlight = 4;
  const int64_t col = this_thread() / kLanes;
  if (col >= weights.rows) return;
  float sums[kGpuFewRows] = {};
  for (int64_t start = int64_t{this_lane()} * kRun; start < weights.cols;
       start += int64_t{kRunsInFlight} * kWarpColumns) {
    Run runs[kRunsInFlight];
    HEADRACE_EACH_OF(u, kRunsInFlight) {
      const int64_t first = start + int64_t{u} * kWarpColumns;
      runs[u] = load(weights, {col, first}, run_length(first, weights.cols));
    }
    HEADRACE_EACH_OF(row, kGpuFewRows) {
      if (row >= args.a.rows) continue;
      HEADRACE_EACH_OF(u, kRunsInFlight) {
        const int64_t first = start + int64_t{u} * kWarpColumns;
        const Run x = load(args.a, {row, first}, run_length(first, weights.cols));
        HEADRACE_EACH_OF_RUN(i) sums[row] += x[i] * runs[u][i];
      }
    }
  }
  HEADRACE_EACH_OF(row, kGpuFewRows) {
    if (row >= args.a.rows) continue;
    const float sum = across_warp(sums[row], Sum());
    if (this_lane() != 0) continue;
    const float rest = load(args.bias, {0, col}, 1)[0] + load(args.addend, {row, col}, 1)[0];
    store(args.out, {row, col}, {{sum + rest}}, 1);
  }
}

inline void few_rows(const GemmArgs& args) {
  const Matrix weights{args.b.data, args.b.dtype, args.b.cols, args.b.rows, args.b.col_stride};
  launch(few_rows_kernel, groups_of(weights.rows, kWarps), args, weights);
}

}  // namespace headrace::cuda
