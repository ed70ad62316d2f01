#pragma once

#include "kernels/cuda/elementwise/noise.h"

// The stored bits mean what they do on the CPU, so a checkpoint goes on under either.
namespace headrace::cuda {

// Each block adds up its own squares, so the sum does not depend on the order in which blocks run.
__global__ void __launch_bounds__(kThreads)
    round_gradient_kernel(Matrix sum, Matrix out, double* squares) {
  constexpr int64_t kStep = kSquareSums * kThreads * kRun;
  double total = 0;
  for (int64_t first = this_thread() * kRun; first < sum.cols; first += kStep) {
    const int length = run_length(first, sum.cols);
    const Run run = load(sum, {0, first}, length);
    float own = 0;
    HEADRACE_EACH_OF_RUN(i) own += run[i] * run[i];
    total += own;
    store(out, {0, first}, run, length);
  }
  total = across_block(total, Sum());
  if (threadIdx.x == 0) squares[blockIdx.x] = total;
}

inline void round_gradient(const Matrix& sum, const Matrix& out, double* squares) {
  const int64_t blocks = blocks_for_runs({1, 1, sum.cols});
  launch(round_gradient_kernel, blocks < kSquareSums ? blocks : kSquareSums, sum, out, squares);
}

// The fold is a shift of a signed number.
__device__ __forceinline__ uint32_t rounding_threshold(int64_t index) {
  const uint32_t mixed = static_cast<uint32_t>(index) * kThresholdFirstFactor;
  const auto folded = static_cast<uint32_t>(static_cast<int32_t>(mixed) >> kThresholdFold);
  return ((mixed ^ folded) * kThresholdSecondFactor) >> 16;
}

// `random` has 16 bits.
__device__ __forceinline__ uint16_t round_at(float value, uint32_t random) {
  return static_cast<uint16_t>((__float_as_uint(value) + random) >> 16);
}

__device__ __forceinline__ uint8_t to_code(float share, uint32_t random, int32_t top) {
  const uint32_t rounded = (__float_as_uint(share) + (random << (kByteShift - 16))) >> kByteShift;
  const int32_t code = static_cast<int32_t>(rounded) - (kByteOne - top);
  if (code < 0) return 0;
  return static_cast<uint8_t>(code < top ? code : top);
}

__device__ __forceinline__ float from_code(int32_t code, int32_t top) {
  return __uint_as_float(static_cast<uint32_t>(code + kByteOne - top) << kByteShift);
}

// A thread's run of the slice. With Moments::kByte, a warp's runs are one block of moments.
struct MomentRun {
  static_assert(kMomentBlock == kWarpColumns);

  int64_t at = 0;
  int length = 0;
  Run first;
  Run second;

  __device__ __forceinline__ float* scales(const AdamWArgs& args) const {
    return args.scales + at / kMomentBlock * 2;
  }
};

__device__ __forceinline__ void load_moments(const AdamWArgs& args, MomentRun& run) {
  if (args.moments != Moments::kByte) {
    const DType dtype = args.moments == Moments::kF32 ? DType::kF32 : DType::kBF16;
    run.first = load({args.first_moment, dtype}, {0, run.at}, run.length);
    run.second = load({args.second_moment, dtype}, {0, run.at}, run.length);
    return;
  }
  const auto firsts = load_raw(static_cast<uint8_t*>(args.first_moment) + run.at, run.length);
  const auto seconds = load_raw(static_cast<uint8_t*>(args.second_moment) + run.at, run.length);
  const float* scales = run.scales(args);
  HEADRACE_EACH_OF_RUN(i) {
    const float magnitude = (firsts[i] & 127) != 0 ? from_code(firsts[i] & 127, 127) : 0;
    run.first[i] = (firsts[i] < 128 ? magnitude : -magnitude) * scales[0];
    run.second[i] = from_code(seconds[i], 255) * scales[1];
  }
}

__device__ __forceinline__ void store_byte_moments(const AdamWArgs& args, const MomentRun& run) {
  float first_scale = 0;
  float second_scale = 0;
  HEADRACE_EACH_OF_RUN(i) {
    first_scale = fmaxf(first_scale, i < run.length ? fabsf(run.first[i]) : 0);
    second_scale = fmaxf(second_scale, i < run.length ? run.second[i] : 0);
  }
  first_scale = across_warp(first_scale, Largest());
  second_scale = across_warp(second_scale, Largest());
  // Every lane has read the old scales by now.
  __syncwarp();
  if (this_lane() == 0) {
    run.scales(args)[0] = first_scale;
    run.scales(args)[1] = second_scale;
  }
  const float first_factor = first_scale > 0 ? 1 / first_scale : 0;
  const float second_factor = second_scale > 0 ? 1 / second_scale : 0;
  RunOf<uint8_t> firsts;
  RunOf<uint8_t> seconds;
  HEADRACE_EACH_OF_RUN(i) {
    const uint32_t random = noise(run.at + i, args.moment_key);
    const uint32_t sign = (__float_as_uint(run.first[i]) >> 24) & 128;
    firsts[i] = sign | to_code(fabsf(run.first[i]) * first_factor, random >> 16, 127);
    seconds[i] = to_code(run.second[i] * second_factor, random & 0xffff, 255);
  }
  store_raw(static_cast<uint8_t*>(args.first_moment) + run.at, firsts, run.length);
  store_raw(static_cast<uint8_t*>(args.second_moment) + run.at, seconds, run.length);
}

__device__ __forceinline__ void store_moments(const AdamWArgs& args, const MomentRun& run) {
  if (args.moments == Moments::kByte) {
    store_byte_moments(args, run);
  } else if (args.moments == Moments::kF32) {
    store_raw(static_cast<float*>(args.first_moment) + run.at, run.first, run.length);
    store_raw(static_cast<float*>(args.second_moment) + run.at, run.second, run.length);
  } else {
    RunOf<uint16_t> firsts;
    RunOf<uint16_t> seconds;
    HEADRACE_EACH_OF_RUN(i) {
      const uint32_t random = noise(run.at + i, args.moment_key);
      firsts[i] = round_at(run.first[i], random >> 16);
      seconds[i] = round_at(run.second[i], random & 0xffff);
    }
    store_raw(static_cast<uint16_t*>(args.first_moment) + run.at, firsts, run.length);
    store_raw(static_cast<uint16_t*>(args.second_moment) + run.at, seconds, run.length);
  }
}

__device__ __forceinline__ Run load_master(const AdamWArgs& args, int64_t at, int length) {
  Run master = load(args.weights, {0, at}, length);
  if (args.low == nullptr) return master;
  const RunOf<uint16_t> low = load_raw(args.low + at, length);
  HEADRACE_EACH_OF_RUN(i) {
    const uint32_t threshold = rounding_threshold(at + i);
    const uint32_t rest = (low[i] + threshold) & 0xffff;
    master[i] = __uint_as_float(__float_as_uint(master[i]) + rest - threshold);
  }
  return master;
}

__device__ __forceinline__ void store_master(const AdamWArgs& args, int64_t at, const Run& master,
                                             int length) {
  if (args.weights.dtype == DType::kF32) {
    store(args.weights, {0, at}, master, length);
    return;
  }
  RunOf<uint16_t> high;
  RunOf<uint16_t> low;
  HEADRACE_EACH_OF_RUN(i) {
    high[i] = round_at(master[i], args.low != nullptr ? rounding_threshold(at + i)
                                                      : noise(at + i, args.weight_key) >> 16);
    low[i] = static_cast<uint16_t>(__float_as_uint(master[i]));
  }
  store_raw(address_of<uint16_t>(args.weights, {0, at}), high, length);
  if (args.low != nullptr) store_raw(args.low + at, low, length);
}

__global__ void __launch_bounds__(kThreads) adamw_kernel(AdamWArgs args) {
  const int64_t at = this_thread() * kRun;
  // Whole warps leave, as the others may shuffle.
  if (at / kWarpColumns * kWarpColumns >= args.weights.cols) return;
  MomentRun run{at, run_length(at, args.weights.cols)};
  const Run gradient = load(args.gradient, {0, at}, run.length);
  Run master = load_master(args, at, run.length);
  load_moments(args, run);
  const float inverse_root_bias = 1 / args.root_bias;
  HEADRACE_EACH_OF_RUN(i) {
    const float g = gradient[i] * args.gradient_scale;
    run.first[i] = fmaf(g - run.first[i], args.one_minus_beta1, run.first[i]);
    run.second[i] = fmaf(g * g, args.one_minus_beta2, run.second[i] * args.beta2);
    const float direction =
        run.first[i] / fmaf(sqrtf(run.second[i]), inverse_root_bias, args.epsilon);
    master[i] = fmaf(direction, -args.step_size, master[i] * args.decay_factor);
  }
  store_master(args, at, master, run.length);
  store_moments(args, run);
}

inline void adamw(const AdamWArgs& args) {
  launch(adamw_kernel, blocks_for_runs({1, 1, args.weights.cols}), args);
}

}  // namespace headrace::cuda
