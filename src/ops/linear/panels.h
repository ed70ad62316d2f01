#pragma once

#include "ops/tensor.h"

// Tensors in the layout of formats/panels.h, which is [..., panels, words, 16, values in a word].
namespace headrace {

// For matrices of [cols, depth].
std::array<int64_t, 4> shape_in_panels(int64_t cols, int64_t depth, at::ScalarType type);

// Fills the contiguous `panels` from [..., cols, depth] of any strides.
void write_panels(const Tensor& matrix, const Tensor& panels);

// A copy as [..., cols, depth], with the padding.
Tensor read_panels(const Tensor& panels);

}  // namespace headrace
