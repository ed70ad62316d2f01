#pragma once

#include "ops/tensor.h"

// Tensors in the layout of kernels/panels.h, which is [..., strips, words, 16, values in a word].
namespace headrace {

// For matrices of [cols, depth].
std::array<int64_t, 4> shape_in_strips(int64_t cols, int64_t depth, at::ScalarType type);

// Fills the contiguous `strips` from [..., cols, depth] of any strides.
void write_strips(const Tensor& matrix, const Tensor& strips);

// A copy as [..., cols, depth], with the padding.
Tensor read_strips(const Tensor& strips);

}  // namespace headrace
