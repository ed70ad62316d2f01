#pragma once

#include "kernels/cuda/access.h"
#include "kernels/scans.h"

// A thread takes a column through a run, and a warp a band. The threads of a warp read the same
// keys and queries, and share nothing else.
namespace headrace::cuda {

static_assert(kBandColumns == kLanes);

struct Column {
  using Values = float;

  class State {
   public:
    __device__ __forceinline__ State(int64_t rows, const float* from)
        : count_(static_cast<int>(rows)) {
      HEADRACE_EACH_OF(i, kMaxRecurrentDim) {
        rows_[i] = from != nullptr && i < count_ ? from[i * kBandColumns] : 0;
      }
    }

    __device__ __forceinline__ void save(float* to) const {
      HEADRACE_EACH_OF(i, kMaxRecurrentDim) {
        if (i < count_) to[i * kBandColumns] = rows_[i];
      }
    }

    __device__ __forceinline__ float dot(const float* a) const {
      float sums[4] = {};
      HEADRACE_EACH_OF(i, kMaxRecurrentDim) {
        if (i < count_) sums[i % 4] = fmaf(rows_[i], a[i], sums[i % 4]);
      }
      return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }

    __device__ __forceinline__ void update(float factor, const float* a, float b) {
      HEADRACE_EACH_OF(i, kMaxRecurrentDim) {
        if (i < count_) rows_[i] = fmaf(a[i], b, rows_[i] * factor);
      }
    }

    __device__ __forceinline__ float update_and_dot(float factor, const float* a, float b,
                                                    const float* c) {
      update(factor, a, b);
      return dot(c);
    }

   private:
    float rows_[kMaxRecurrentDim];
    int count_;
  };

  static __device__ __forceinline__ float multiply_add(float a, float b, float c) {
    return fmaf(a, b, c);
  }
  static __device__ __forceinline__ void prefetch(const float* /*from*/, int64_t /*values*/) {}
  // A column of a band's padding reads zeros, so that a stored state has them there.
  __device__ __forceinline__ float load(const float* from) const { return is_real ? *from : 0; }
  __device__ __forceinline__ void store(float* to, float value) const {
    if (is_real) *to = value;
  }

  int64_t first;
  bool is_real;
};

// Where threads are dealt to vectors of `width` in whole bands.
__device__ __forceinline__ int64_t own_vector(int64_t width) {
  return this_thread() / (bands_in(width) * kBandColumns);
}

__device__ __forceinline__ Column own_column(int64_t width) {
  const int64_t first = this_thread() % (bands_in(width) * kBandColumns);
  return {first, first < width};
}

HEADRACE_ANYWHERE int64_t blocks_for_bands(int64_t vectors, int64_t width) {
  return groups_of(vectors * bands_in(width), kWarps);
}

__global__ void __launch_bounds__(kThreads) convolve_kernel(ConvolutionArgs args) {
  const int64_t run = own_vector(args.x.cols);
  if (run >= args.scans.run_count) return;
  scans::convolve(args, args.scans.runs[run], own_column(args.x.cols));
}

__global__ void __launch_bounds__(kThreads) convolve_backward_kernel(ConvolutionArgs args) {
  if (own_vector(args.x.cols) == 0) scans::convolve_backward(args, own_column(args.x.cols));
}

__global__ void __launch_bounds__(kThreads) sum_before_kernel(RunningSumArgs args) {
  const int64_t run = own_vector(args.x.cols);
  if (run >= args.scans.run_count) return;
  scans::sum_before(args, args.scans.runs[run], own_column(args.x.cols));
}

enum class DeltaScan : uint8_t { kForward, kValuesBackward, kKeysBackward };

template <DeltaScan Scan>
__global__ void __launch_bounds__(kThreads) delta_kernel(DeltaArgs args, int64_t width) {
  const int64_t vector = own_vector(width);
  if (vector >= args.scans.run_count * args.heads()) return;
  const scans::DeltaHead head(args, vector % args.heads());
  const ScanRun run = args.scans.runs[vector / args.heads()];
  if constexpr (Scan == DeltaScan::kForward) {
    scans::delta_rule(head, run, own_column(width));
  } else if constexpr (Scan == DeltaScan::kValuesBackward) {
    scans::delta_values_backward(head, run, own_column(width));
  } else {
    scans::delta_keys_backward(head, run, own_column(width));
  }
}

inline void convolve(const ConvolutionArgs& args) {
  if (args.d_x.data == nullptr) {
    launch(convolve_kernel, blocks_for_bands(args.scans.run_count, args.x.cols), args);
  } else {
    launch(convolve_backward_kernel, blocks_for_bands(1, args.x.cols), args);
  }
}

inline void sum_before(const RunningSumArgs& args) {
  launch(sum_before_kernel, blocks_for_bands(args.scans.run_count, args.x.cols), args);
}

inline void delta_rule(const DeltaArgs& args) {
  const auto run = [&](void (*kernel)(DeltaArgs, int64_t), int64_t width) {
    launch(kernel, blocks_for_bands(args.scans.run_count * args.heads(), width), args, width);
  };
  if (args.d_v.data == nullptr) {
    run(delta_kernel<DeltaScan::kForward>, args.value_dim);
    return;
  }
  run(delta_kernel<DeltaScan::kValuesBackward>, args.value_dim);
  run(delta_kernel<DeltaScan::kKeysBackward>, args.key_dim);
}

}  // namespace headrace::cuda
