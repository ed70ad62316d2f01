#pragma once

#include "ops/tensor.h"

namespace headrace {

// A quantised matrix as fp32 [out, in] with either stride 1, in plain ATen. The caller has checked
// the sizes.
Tensor widen_by_reference(const Quantisation& form, const Tensor& bytes, const Tensor& scales);

}  // namespace headrace
