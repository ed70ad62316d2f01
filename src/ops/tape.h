#pragma once

#include <functional>
#include <span>

#include "ops/attention/attention.h"
#include "ops/nn/activation.h"
#include "ops/nn/norm.h"

// The operations as functions of libtorch's autograd, to be mixed with any of ATen's. They take
// weights' handles, so adapters, weight formats and tuned kernels apply, and their backward passes
// add to the sinks. Outside `differentiate` they record nothing.
namespace headrace::tape {

Tensor linear(const Tensor& x, const Affine& affine, int64_t width);
Tensor norm(const Tensor& x, const Affine& affine, NormForm form);
// `factor` may be absent.
Tensor apply_curve(Curve curve, const Tensor& x, const Tensor& factor = {});
// Within one sequence.
Tensor attention(const AttentionShape& shape, const Qkv& qkv);
// Rotates each half of each head of x by its own table, as `rope` does a whole head.
Tensor rope_by_halves(const Tensor& x, std::span<const Tensor, 2> tables, int64_t head_dim);
// Those rows of a table, with the width, type and device of `like`.
Tensor look_up(const Weight& table, std::span<const int64_t> rows, const Tensor& like);

// Computes `function` of x again, and takes `d_out` of its result back through it. Returns the
// gradient of x if that is wanted. No record is left, so the weights may go afterwards.
Tensor differentiate(const std::function<Tensor(const Tensor&)>& function, const Tensor& x,
                     const Tensor& d_out, bool wants_input);

}  // namespace headrace::tape
