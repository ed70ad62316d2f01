// Compiled once per instruction set, with HEADRACE_ISA as the name of that build's namespace.

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/attention/attention_backward.h"
#include "kernels/cpu/attention/paged_attention.h"
#include "kernels/cpu/attention/recurrent.h"
#include "kernels/cpu/attention/rope.h"
#include "kernels/cpu/elementwise/activation.h"
#include "kernels/cpu/elementwise/cross_entropy.h"
#include "kernels/cpu/elementwise/dropout.h"
#include "kernels/cpu/elementwise/experts.h"
#include "kernels/cpu/elementwise/norm.h"
#include "kernels/cpu/elementwise/optimizer.h"
#include "kernels/cpu/elementwise/rows.h"
#include "kernels/cpu/graph/stacked_product.h"
#include "kernels/cpu/graph/traversal.h"
#include "kernels/cpu/matmul/products.h"

namespace headrace::cpu::HEADRACE_ISA {

extern const Kernels kKernels = {
    .name = C10_STRINGIZE(HEADRACE_ISA),
    .gemm = multiply_matrices,
    .multiply_quantised = multiply_quantised,
    .widen = widen,
    .multiply_together = multiply_together,
    .pack_groups = pack_groups,
    .quantise = quantise,
    .pack_panels = pack_panels,
    .attention = attention,
    .attention_backward = attention_backward,
    .paged_store = paged_store,
    .paged_attention = paged_attention,
    .norm = norm,
    .norm_backward = norm_backward,
    .rope = rope,
    .activate = activate,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .sum_before = sum_before,
    .clamped_swiglu = clamped_swiglu,
    .move_rows = move_rows,
    .add_sinks = add_sinks,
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
    .spin_multiply_add = spin_multiply_add,
};

}  // namespace headrace::cpu::HEADRACE_ISA
