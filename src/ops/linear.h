#pragma once

#include "ops/operation.h"
#include "ops/weight.h"

// The three products of a projection. Results may be fp32 whatever the operands' type, and an
// addend may be the result itself.
namespace headrace {

// out = x W^T + bias + addend
void linear(const Tensor& x, const Affine& affine, const Tensor& out, const Tensor& addend = {});

// d_x = d_out W + addend
void linear_input_gradient(const Tensor& d_out, const Affine& affine, const Tensor& d_x,
                           const Tensor& addend = {});

// Adds to the sinks of the weight and the bias, where they have one.
void linear_weight_gradient(const Tensor& d_out, const Affine& affine, const Tensor& x);

// The temporary of a product that sums `depth` terms into bf16 [rows, cols].
int64_t linear_workspace_bytes(int64_t rows, int64_t cols, int64_t depth, const Method& method);

}  // namespace headrace
