#pragma once

#include "ops/tensor.h"

// The kernels' random bits in plain ATen, for the references. All are flat, and int32.
namespace headrace {

Tensor indices_of(const Tensor& values);
// 32 bits for each value, from its index and the key.
Tensor noise_for(const Tensor& values, int32_t key);

Tensor low_half(const Tensor& bits);
Tensor high_half(const Tensor& bits);

}  // namespace headrace
