#pragma once

#include "ops/operation.h"
#include "ops/weight.h"

// Single matrix products, of which ops/linear.h makes projections. They ignore adaptations. Results
// and addends may be fp32 whatever the operands' type, and an addend may be the result itself.
namespace headrace {

// out = a b + addend + bias
void multiply(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend = {},
              const Tensor& bias = {});

// out = x W^T + bias + addend
void project(const Tensor& x, const Affine& affine, const Tensor& out, const Tensor& addend = {});

// [out, in]
Tensor matrix_of(const Weight& weight);

// The temporary of a product that sums `depth` terms into bf16 [rows, cols].
int64_t product_workspace_bytes(int64_t rows, int64_t cols, int64_t depth, const Method& method);

}  // namespace headrace
