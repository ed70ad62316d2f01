#pragma once

#include "kernels/cuda/access.h"

// A warp takes a vector, and finds it in the cache after its first sweep. The residual's sum is
// part of the backward kernel; in the forward pass it is part of the product before the norm.
namespace headrace::cuda {

HEADRACE_ANYWHERE Vectors vectors_of(const NormArgs& args) {
  const int64_t width = args.weight.cols;
  return {args.x.rows, args.x.cols / width, width, width};
}

// Calls body(first, length) for this lane's runs of a vector.
template <class Body>
__device__ __forceinline__ void for_each_run_of_lane(int64_t width, const Body& body) {
  for (int64_t first = int64_t{this_lane()} * kRun; first < width; first += kWarpColumns) {
    body(first, run_length(first, width));
  }
}

__device__ __forceinline__ float mean_across_warp(float sum, int64_t width) {
  return across_warp(sum, Sum()) / static_cast<float>(width);
}

__device__ __forceinline__ Run weight_of(const NormArgs& args, int64_t first, int length) {
  Run weight = load(args.weight, {0, first}, length);
  HEADRACE_EACH_OF_RUN(i) weight[i] += args.offset;
  return weight;
}

// unit = (x - mean) * scale
struct Spread {
  float mean = 0;
  float scale = 0;
};

__device__ __forceinline__ Spread spread_of(const NormArgs& args, Place start) {
  const int64_t width = args.weight.cols;
  float mean = 0;
  if (args.bias.data != nullptr) {
    for_each_run_of_lane(width, [&](int64_t first, int length) {
      const Run x = load(args.x, start + first, length);
      HEADRACE_EACH_OF_RUN(i) mean += x[i];
    });
    mean = mean_across_warp(mean, width);
  }
  float squares = 0;
  for_each_run_of_lane(width, [&](int64_t first, int length) {
    const Run x = load(args.x, start + first, length);
    HEADRACE_EACH_OF_RUN(i) squares += i < length ? (x[i] - mean) * (x[i] - mean) : 0;
  });
  return {mean, 1 / sqrtf(mean_across_warp(squares, width) + args.epsilon)};
}

__global__ void __launch_bounds__(kThreads) norm_kernel(NormArgs args, Matrix out) {
  const Vectors vectors = vectors_of(args);
  const int64_t vector = this_thread() / kLanes;
  if (vector >= vectors.count()) return;
  const Place start = vectors.start(vector);
  const Spread spread = spread_of(args, start);
  for_each_run_of_lane(vectors.width, [&](int64_t first, int length) {
    Run x = load(args.x, start + first, length);
    const Run weight = weight_of(args, first, length);
    const Run bias = load(args.bias, {0, first}, length);
    HEADRACE_EACH_OF_RUN(i) x[i] = (x[i] - spread.mean) * spread.scale * weight[i] + bias[i];
    store(out, start + first, x, length);
  });
}

// All that a value's gradient needs from the rest of its vector.
struct NormFacts {
  Spread spread;
  float along = 0;   // The mean of d_unit * unit.
  float offset = 0;  // The mean of d_unit, for LayerNorm.
};

static_assert(sizeof(NormFacts) == kNormFacts * sizeof(float));

__global__ void __launch_bounds__(kThreads)
    norm_facts_kernel(NormArgs args, NormGradients gradients) {
  const Vectors vectors = vectors_of(args);
  const int64_t vector = this_thread() / kLanes;
  if (vector >= vectors.count()) return;
  const Place start = vectors.start(vector);
  NormFacts facts{spread_of(args, start)};
  for_each_run_of_lane(vectors.width, [&](int64_t first, int length) {
    const Run x = load(args.x, start + first, length);
    const Run d_y = load(gradients.d_out, start + first, length);
    const Run weight = weight_of(args, first, length);
    HEADRACE_EACH_OF_RUN(i) {
      facts.along += d_y[i] * weight[i] * ((x[i] - facts.spread.mean) * facts.spread.scale);
      facts.offset += d_y[i] * weight[i];
    }
  });
  facts.along = mean_across_warp(facts.along, vectors.width);
  facts.offset = args.bias.data != nullptr ? mean_across_warp(facts.offset, vectors.width) : 0;
  if (this_lane() == 0) reinterpret_cast<NormFacts*>(gradients.facts)[vector] = facts;
}

// A block takes a band, and its warps take turns at the vectors. So the parameters' sums stay in
// registers at any width, and need no atomics.
__global__ void __launch_bounds__(kThreads)
    norm_backward_kernel(NormArgs args, NormGradients gradients) {
  static_assert(kWarpColumns == kThreads);
  __shared__ float of_warps[2][kWarps][kWarpColumns];
  const Vectors vectors = vectors_of(args);
  const Band band = band_of(vectors, blockIdx.x);
  const int64_t first = band.first + int64_t{this_lane()} * kRun;
  const int length = run_length(first, vectors.width);
  const Run weight = weight_of(args, first, length);
  Run d_weight{};
  Run d_bias{};
  for (int64_t vector = band.begin_vector + this_warp(); vector < band.end_vector && length > 0;
       vector += kWarps) {
    const Place place = vectors.start(vector) + first;
    const NormFacts facts = reinterpret_cast<const NormFacts*>(gradients.facts)[vector];
    const Run x = load(args.x, place, length);
    const Run d_y = load(gradients.d_out, place, length);
    Run d_x = load(gradients.addend, place, length);
    HEADRACE_EACH_OF_RUN(i) {
      const float unit = (x[i] - facts.spread.mean) * facts.spread.scale;
      d_x[i] += (d_y[i] * weight[i] - unit * facts.along - facts.offset) * facts.spread.scale;
      d_weight[i] += d_y[i] * unit;
      d_bias[i] += d_y[i];
    }
    store(gradients.d_x, place, d_x, length);
  }
  HEADRACE_EACH_OF_RUN(i) {
    of_warps[0][this_warp()][this_lane() * kRun + i] = d_weight[i];
    of_warps[1][this_warp()][this_lane() * kRun + i] = d_bias[i];
  }
  __syncthreads();
  const int64_t col = band.first + threadIdx.x;
  for (int kind = 0; kind < 2 && col < vectors.width; ++kind) {
    float sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += of_warps[kind][warp][threadIdx.x];
    gradients.sums[(band.sum * 2 + kind) * vectors.width + col] = sum;
  }
}

inline void norm(const NormArgs& args, const Matrix& out) {
  launch(norm_kernel, groups_of(vectors_of(args).count(), kWarps), args, out);
}

inline void norm_backward(const NormArgs& args, const NormGradients& gradients) {
  launch(norm_facts_kernel, groups_of(vectors_of(args).count(), kWarps), args, gradients);
  launch(norm_backward_kernel, blocks_for_bands(vectors_of(args)), args, gradients);
}

}  // namespace headrace::cuda
