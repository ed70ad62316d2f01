#pragma once

#include "kernels/cuda/elementwise/noise.h"

namespace headrace::cuda {

__global__ void __launch_bounds__(kThreads) dropout_kernel(DropoutArgs args, Vectors rows) {
  const auto [place, first, length] = share_of(rows, this_thread());
  if (length == 0) return;
  const Run x = load(args.x, place, length);
  Run sum = load(args.addend, place, length);
  HEADRACE_EACH_OF_RUN(i) {
    const auto random =
        static_cast<int32_t>(noise(place.row * rows.width + first + i, args.key) >> 16);
    sum[i] += random >= args.threshold ? x[i] : 0;
  }
  store(args.out, place, sum, length);
}

inline void dropout(const DropoutArgs& args) {
  const Vectors rows{args.x.rows, 1, args.x.cols};
  launch(dropout_kernel, blocks_for_runs(rows), args, rows);
}

}  // namespace headrace::cuda
