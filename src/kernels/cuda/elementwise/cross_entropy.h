#pragma once

#include <cfloat>

#include "kernels/cuda/access.h"

// A block takes a row of the tile, and reads it once.
namespace headrace::cuda {

inline constexpr int kBlockWidth = kThreads * kRun;

__global__ void __launch_bounds__(kThreads) softmax_totals_kernel(SoftmaxArgs args) {
  const int64_t row = blockIdx.x;
  const int64_t width = args.logits.cols;
  auto* totals = address_of<float>(args.totals, {row, 0});
  // The first thread carries on from the earlier tiles.
  const bool carries = threadIdx.x == 0 && args.first_id > 0;
  float largest = carries ? totals[0] : -FLT_MAX;
  float sum = carries ? totals[1] : 0;
  for (int64_t first = int64_t{threadIdx.x} * kRun; first < width; first += kBlockWidth) {
    const int length = run_length(first, width);
    const Run logits = load(args.logits, {row, first}, length);
    const float before = largest;
    HEADRACE_EACH_OF_RUN(i) largest = i < length ? fmaxf(largest, logits[i]) : largest;
    sum *= expf(before - largest);
    HEADRACE_EACH_OF_RUN(i) sum += i < length ? expf(logits[i] - largest) : 0;
  }
  const float row_largest = across_block(largest, Largest());
  const float row_sum = across_block(sum * expf(largest - row_largest), Sum());
  if (threadIdx.x != 0) return;
  totals[0] = row_largest;
  totals[1] = row_sum;
  const int64_t target = args.targets[row] - args.first_id;
  if (target >= 0 && target < width) {
    totals[2] = *address_of<float>(args.logits, {row, target});
  } else if (!carries) {
    totals[2] = 0;
  }
}

__global__ void __launch_bounds__(kThreads)
    softmax_gradient_kernel(SoftmaxArgs args, Matrix d_logits, float scale) {
  const int64_t row = blockIdx.x;
  const int64_t width = args.logits.cols;
  const float* totals = address_of<float>(args.totals, {row, 0});
  const float largest = totals[0];
  const float factor = scale / totals[1];
  const int64_t target = args.targets[row] - args.first_id;
  for (int64_t begin = 0; begin < width; begin += kBlockWidth) {
    const int64_t first = begin + int64_t{threadIdx.x} * kRun;
    const int length = run_length(first, width);
    Run run = load(args.logits, {row, first}, length);
    HEADRACE_EACH_OF_RUN(i) {
      const float share = run[i] * args.inverse_cap;
      run[i] = (expf(run[i] - largest) * factor - (first + i == target ? scale : 0)) *
               (1 - share * share);
    }
    // A bf16 result takes the place of logits that other threads read in this round, or earlier.
    __syncthreads();
    store(d_logits, {row, first}, run, length);
  }
}

inline void softmax_totals(const SoftmaxArgs& args) {
  launch(softmax_totals_kernel, args.logits.rows, args);
}

inline void softmax_gradient(const SoftmaxArgs& args, const Matrix& d_logits, float scale) {
  launch(softmax_gradient_kernel, args.logits.rows, args, d_logits, scale);
}

}  // namespace headrace::cuda
