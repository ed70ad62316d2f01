#pragma once

#include "ops/operation.h"
#include "ops/weight.h"

// Weights in int8, FP6 and MXFP4, as kernels/quantised.h lays them out.
namespace headrace {

const char* name_of(WeightFormat format);
// As `--weights` has it, where plain weights go by their precision.
std::string name_of(WeightFormat format, DType precision);

// Fills `bytes` with the int8 or FP6 of `matrix`, which is [out, in] with either stride 1, on the
// host. A group that holds a NaN or an infinity gets a scale that is not finite.
void quantise(const Tensor& matrix, WeightFormat format, const Tensor& bytes);

// The weight's values as [out, in] in its precision, or those of the given rows. In fp32 they are
// exact, though kernels may take subnormal numbers for zero.
Tensor widened(const Weight& weight, const Tensor& rows = {});

// out = x W^T + bias + addend, straight from the codes. Returns false, and does nothing, where the
// weight is to be widened instead: in fp32, for many rows on a GPU, and without the kernels.
//
// A CPU rounds `x` to int8 in the weight's groups, whatever the number of rows.
bool multiply_quantised(const Tensor& x, const Affine& affine, const Tensor& out,
                        const Tensor& addend);

// The temporaries of widening [outputs, inputs], with the result.
int64_t widening_bytes(int64_t outputs, int64_t inputs, const Method& method);

}  // namespace headrace
