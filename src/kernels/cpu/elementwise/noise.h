#pragma once

#include "kernels/cpu/simd.h"

// Random bits as a function of an index and a key.
namespace headrace::cpu::HEADRACE_ISA {

HEADRACE_INLINE IntVec indices_from(int64_t at) {
  return IntVec::arange(0, 1) + IntVec(static_cast<int32_t>(at));
}

HEADRACE_INLINE IntVec noise(int64_t at, int32_t key) {
  IntVec bits = indices_from(at) + IntVec(key);
  for (const int32_t factor : kNoiseFactors) {
    bits = bits * IntVec(factor);
    bits = bits ^ ((bits >> IntVec(kNoiseFold)) & IntVec((1 << (32 - kNoiseFold)) - 1));
  }
  return bits;
}

HEADRACE_INLINE IntVec low_half(IntVec bits) { return bits & IntVec(0xffff); }
HEADRACE_INLINE IntVec high_half(IntVec bits) { return low_half(bits >> IntVec(16)); }

}  // namespace headrace::cpu::HEADRACE_ISA
