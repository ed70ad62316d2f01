#pragma once

#include "ops/linear/weight.h"

// What only the weights of pre-quantised checkpoints need: FP8, AWQ and GPTQ, as kernels/grouped.h
// lays them out. ops/linear/quantised.h multiplies and widens them.
namespace headrace {

// Throws unless the bytes are such a matrix.
QuantisedMatrix grouped_matrix(const Tensor& bytes, const Quantisation& form);

// [out, in] in the weight's precision, with either stride 1. It must not be packed.
Tensor widened_groups(const Tensor& bytes, const Quantisation& form);

// Fills a packed weight from the checkpoint's bytes at its own start, by way of a copy. Only a
// CPU's kernels read such a weight, in products with bf16.
void pack_groups(const Weight& weight);

}  // namespace headrace
