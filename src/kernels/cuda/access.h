#pragma once

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "kernels/cuda/layout.h"

// A loop that nvcc unrolls, so that the arrays that it indexes stay in registers.
#ifdef __CUDACC__
#define HEADRACE_EACH_OF(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#else
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a variable.
#define HEADRACE_EACH_OF(i, count) for (int i = 0; (i) < (count); ++(i))
#endif
#define HEADRACE_EACH_OF_RUN(i) HEADRACE_EACH_OF(i, kRun)

// Loads, stores and reductions. Types and alignment are tested at run time, which costs a kernel
// that waits for memory nothing, and leaves one form of each kernel to check.
namespace headrace::cuda {

template <class T>
struct alignas(kRun * sizeof(T) < 16 ? kRun * sizeof(T) : 16) RunOf {
  T values[kRun];

  __device__ __forceinline__ T& operator[](int i) { return values[i]; }
  __device__ __forceinline__ T operator[](int i) const { return values[i]; }
};

using Run = RunOf<float>;

template <class T>
__device__ __forceinline__ bool is_whole(const T* data, int length) {
  return length == kRun && reinterpret_cast<uintptr_t>(data) % alignof(RunOf<T>) == 0;
}

// What lies past `length` is not read, and comes back as zero.
template <class T>
__device__ __forceinline__ RunOf<T> load_raw(const T* from, int length) {
  if (is_whole(from, length)) return *reinterpret_cast<const RunOf<T>*>(from);
  RunOf<T> run;
  HEADRACE_EACH_OF_RUN(i) run[i] = i < length ? from[i] : T{0};
  return run;
}

template <class T>
__device__ __forceinline__ void store_raw(T* to, const RunOf<T>& run, int length) {
  if (is_whole(to, length)) {
    *reinterpret_cast<RunOf<T>*>(to) = run;
    return;
  }
  HEADRACE_EACH_OF_RUN(i) {
    if (i < length) to[i] = run[i];
  }
}

__device__ __forceinline__ float from_bf16(uint32_t bits) { return __uint_as_float(bits << 16); }

// To nearest, and ties to even.
__device__ __forceinline__ uint16_t to_bf16(float value) {
  const uint32_t bits = __float_as_uint(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

template <class T>
__device__ __forceinline__ T* address_of(const Matrix& matrix, Place place) {
  return reinterpret_cast<T*>(static_cast<char*>(matrix.data) + offset_bytes(matrix, place));
}

// An absent matrix reads as zeros.
__device__ __forceinline__ Run load(const Matrix& matrix, Place place, int length) {
  if (matrix.data == nullptr) return {};
  if (matrix.dtype == DType::kF32) return load_raw(address_of<float>(matrix, place), length);
  const RunOf<uint16_t> bits = load_raw(address_of<uint16_t>(matrix, place), length);
  Run run;
  HEADRACE_EACH_OF_RUN(i) run[i] = from_bf16(bits[i]);
  return run;
}

__device__ __forceinline__ void store(const Matrix& matrix, Place place, const Run& run,
                                      int length) {
  if (matrix.dtype == DType::kF32) {
    store_raw(address_of<float>(matrix, place), run, length);
    return;
  }
  RunOf<uint16_t> bits;
  HEADRACE_EACH_OF_RUN(i) bits[i] = to_bf16(run[i]);
  store_raw(address_of<uint16_t>(matrix, place), bits, length);
}

__device__ __forceinline__ int64_t this_thread() { return thread_number(blockIdx.x, threadIdx.x); }
__device__ __forceinline__ int this_lane() { return static_cast<int>(threadIdx.x % kLanes); }
__device__ __forceinline__ int this_warp() { return static_cast<int>(threadIdx.x / kLanes); }

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Every thread of the warp must call it, and each gets the result.
template <class T, class Combine>
__device__ __forceinline__ T across_warp(T value, Combine combine) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  return value;
}

// Likewise for the block.
template <class T, class Combine>
__device__ __forceinline__ T across_block(T value, Combine combine) {
  __shared__ T of_warps[kWarps];
  value = across_warp(value, combine);
  if (this_lane() == 0) of_warps[this_warp()] = value;
  __syncthreads();
  value = of_warps[0];
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, of_warps[warp]);
  __syncthreads();
  return value;
}

}  // namespace headrace::cuda
