#pragma once

#include "kernels/cuda/access.h"

// The random bits that the CPU draws for the same index and key.
namespace headrace::cuda {

__device__ __forceinline__ uint32_t noise(int64_t index, int32_t key) {
  constexpr uint32_t kFirst = kNoiseFactors[0];
  constexpr uint32_t kSecond = kNoiseFactors[1];
  uint32_t bits = (static_cast<uint32_t>(index) + static_cast<uint32_t>(key)) * kFirst;
  bits = (bits ^ (bits >> kNoiseFold)) * kSecond;
  return bits ^ (bits >> kNoiseFold);
}

}  // namespace headrace::cuda
