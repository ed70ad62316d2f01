#pragma once

#include "kernels/cuda/access.h"

namespace headrace::cuda {

// `halves` is the first half of what turns in each head.
__global__ void __launch_bounds__(kThreads)
    rope_kernel(Matrix x, Matrix table, Vectors halves, float direction) {
  const auto [place, first, length] = share_of(halves, this_thread());
  if (length == 0) return;
  Run low = load(x, place, length);
  Run high = load(x, place + halves.width, length);
  const Run cos = load(table, {place.row, first}, length);
  const Run sin = load(table, {place.row, halves.width + first}, length);
  HEADRACE_EACH_OF_RUN(i) {
    const float turned = low[i] * cos[i] - high[i] * (direction * sin[i]);
    high[i] = high[i] * cos[i] + low[i] * (direction * sin[i]);
    low[i] = turned;
  }
  store(x, place, low, length);
  store(x, place + halves.width, high, length);
}

inline void rope(const Matrix& x, const Matrix& table, int64_t head_dim, bool inverse) {
  const Vectors halves{x.rows, x.cols / head_dim, table.cols / 2, head_dim};
  launch(rope_kernel, blocks_for_runs(halves), x, table, halves, inverse ? -1.0F : 1.0F);
}

}  // namespace headrace::cuda
