#pragma once

#include <cstdint>

#include "base/dtype.h"

#ifdef __CUDACC__
#define HEADRACE_ANYWHERE __host__ __device__ __forceinline__
#else
#define HEADRACE_ANYWHERE inline
#endif

// The layout of what is multiplied many times by few rows: resident weights, and cached keys and
// values. It is the same for every instruction set, and KV caches on disk hold it.
//
// A panel is 16 columns of the result. It holds a cache line for each step along the summed
// dimension, with a 32-bit word for each column: an fp32 value, or two neighbouring bf16 values.
// Columns and depth are padded with zeros to multiples of 16.
namespace headrace {

inline constexpr int64_t kPanelColumns = 16;
inline constexpr int64_t kLineBytes = 64;

HEADRACE_ANYWHERE int64_t values_per_word(DType dtype) { return dtype == DType::kF32 ? 1 : 2; }

HEADRACE_ANYWHERE int64_t padded_for_panels(int64_t size) {
  return (size + kPanelColumns - 1) / kPanelColumns * kPanelColumns;
}

// `depth` is padded.
HEADRACE_ANYWHERE int64_t index_in_panels(int64_t col, int64_t at, int64_t depth, DType dtype) {
  const int64_t in_word = dtype == DType::kF32 ? 0 : at & 1;
  return (col / kPanelColumns * depth + at - in_word) * kPanelColumns +
         col % kPanelColumns * values_per_word(dtype) + in_word;
}

}  // namespace headrace
