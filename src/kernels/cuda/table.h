#pragma once

// Whoever includes this has declared launch(kernel, blocks, arguments...), which runs `blocks`
// blocks of kThreads threads.

#include "kernels/cuda/attention/paged_attention.h"
#include "kernels/cuda/attention/recurrent.h"
#include "kernels/cuda/attention/rope.h"
#include "kernels/cuda/elementwise/activation.h"
#include "kernels/cuda/elementwise/cross_entropy.h"
#include "kernels/cuda/elementwise/dropout.h"
#include "kernels/cuda/elementwise/norm.h"
#include "kernels/cuda/elementwise/optimizer.h"
#include "kernels/cuda/elementwise/rows.h"
#include "kernels/cuda/graph/stacked_product.h"
#include "kernels/cuda/graph/traversal.h"
#include "kernels/cuda/matmul/few_rows.h"
#include "kernels/cuda/matmul/grouped.h"
#include "kernels/cuda/matmul/quantised.h"

namespace headrace::cuda {

constexpr Kernels kKernels = {
    .name = "cuda",
    .gemm = few_rows,
    .multiply_quantised = multiply_quantised,
    .widen = widen,
    .paged_store = paged_store,
    .paged_attention = paged_attention,
    .norm = norm,
    .norm_backward = norm_backward,
    .rope = rope,
    .activate = activate,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .sum_before = sum_before,
    .copy_rows = copy_rows,
    .stacked_product = stacked_product,
    .stacked_gradient = stacked_gradient,
    .traverse = traverse,
    .score_gradient = score_gradient,
    .dropout = dropout,
    .softmax_totals = softmax_totals,
    .softmax_gradient = softmax_gradient,
    .round_gradient = round_gradient,
    .adamw = adamw,
};

}  // namespace headrace::cuda
