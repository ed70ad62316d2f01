#pragma once

#include <cstdint>

namespace headrace {

// The types of weights and activations. fp16 occurs only in source files.
enum class DType : uint8_t { kF32, kBF16, kF16 };

constexpr int64_t size_of(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

// How a matrix of weights is coded. kernels/quantised.h and kernels/grouped.h have the layouts.
enum class WeightFormat : uint8_t {
  kPlain,
  kInt8,
  kFp6,
  kMxfp4,
  kMxfp4Scales,  // The tensor that goes with one of MXFP4.
  kFp8,
  kAwq,
  kGptq,
  kFp16,  // Values that are used where they lie in a file, and rounded to bf16 at each use.
};

}  // namespace headrace
