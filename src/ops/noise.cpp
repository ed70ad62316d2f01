#include "ops/noise.h"

#include <ATen/ops/arange.h>

namespace headrace {

Tensor indices_of(const Tensor& values) {
  return at::arange(values.numel(), values.options().dtype(at::kInt));
}

Tensor low_half(const Tensor& bits) { return bits.bitwise_and(0xffff); }
Tensor high_half(const Tensor& bits) { return bits.bitwise_right_shift(16).bitwise_and_(0xffff); }

Tensor noise_for(const Tensor& values, int32_t key) {
  Tensor bits = indices_of(values).add_(key);
  for (const int32_t factor : kNoiseFactors) {
    bits.mul_(factor).bitwise_xor_(
        bits.bitwise_right_shift(kNoiseFold).bitwise_and_((1 << (32 - kNoiseFold)) - 1));
  }
  return bits;
}

}  // namespace headrace
