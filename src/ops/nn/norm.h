#pragma once

#include "ops/linear/weight.h"

// RMSNorm, or with a bias LayerNorm. A row of x holds one or more vectors of the weight's width,
// such as attention heads, and each is normalised alone.
namespace headrace {

struct NormForm {
  float epsilon = 0;
  float offset = 0;  // Added to the weight, in fp32.
};

// For a norm without parameters: the offset is then its factor.
Affine no_scale(const Tensor& like, int64_t width);

// Returns `out`, which is made if absent.
Tensor norm(const Tensor& x, const Affine& affine, NormForm form, Tensor out = {});

// d_x = the gradient of x + addend, and adds to the parameters' sinks. d_out may be fp32, and d_x
// may be either d_out or the addend.
void norm_backward(const Tensor& x, const Affine& affine, NormForm form, const Tensor& d_out,
                   const Tensor& d_x, const Tensor& addend = {});

int64_t norm_workspace_bytes(int64_t rows, int64_t width);

}  // namespace headrace
