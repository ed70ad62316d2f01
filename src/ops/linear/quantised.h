#pragma once

#include "ops/linear/weight.h"
#include "ops/operation.h"

// Operations on weights in any format of formats/weight_format.h but the plain one.
namespace headrace {

// As `--weights` has it, where plain weights go by their precision.
std::string name_of(WeightFormat format, DType precision);

// Fills `bytes` with the slabs of `matrix`, which is [out, in] with either stride 1, on the
// host. A group that holds a NaN or an infinity gets a scale that is not finite.
void quantise(const Tensor& matrix, WeightFormat format, const Tensor& bytes);

// The weight's values as [out, in] in its precision, or those of the given rows. In fp32 they are
// exact, though kernels may take subnormal numbers for zero. Either stride may be 1.
Tensor widened(const Weight& weight, const Tensor& rows = {});

// The kernels' view of a weight that has codes.
QuantisedMatrix codes_of(const Weight& weight);

// Fills a packed weight from the checkpoint's bytes at its own start, by way of a copy. Only a
// CPU's kernels read such a weight, in products with bf16.
void pack_groups(const Weight& weight);

// out = x W^T + bias + addend, straight from the codes. Returns false, and does nothing, where the
// weight is to be widened instead: in fp32, for many rows or reordered inputs on a GPU, and without
// the kernels.
//
// A CPU rounds `x` to int8 in groups of 32, whatever the number of rows, unless the weight is in
// FP8 or fp16.
bool multiply_quantised(const Tensor& x, const Affine& affine, const Tensor& out,
                        const Tensor& addend);

// The temporary of that product with fp16 on a CPU.
inline constexpr int64_t kRoundedBytes = int64_t{1} << 19;

// The temporaries of widening [outputs, inputs], with the result.
int64_t widening_bytes(int64_t outputs, int64_t inputs, const Method& method);

}  // namespace headrace
