#include "ops/activation.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "ops/kernel_choice.h"

namespace headrace {
namespace {

void run_clamped(Clamping clamping, const Tensor& x, const Tensor& out, const Tensor& d_out,
                 const Tensor& d_x) {
  const auto [slope, limit] = clamping;
  const Kernels* kernels = kernels_for(Operation::kExperts, {x, out, d_out, d_x});
  if (kernels != nullptr && kernels->clamped_swiglu != nullptr) {
    kernels->clamped_swiglu({to_matrix(x), to_matrix(out), to_matrix(d_out), to_matrix(d_x)}, slope,
                            limit);
    return;
  }
  const auto every_other = [](const Tensor& all, int64_t first) {
    return all.slice(1, first, all.size(1), 2);
  };
  const Tensor input = x.to(at::kFloat);
  const Tensor gate = every_other(input, 0).clamp_max(limit);
  const Tensor up = every_other(input, 1).clamp(-limit, limit).add_(1);
  const Tensor scaled = gate.mul(slope);
  const Tensor gated = scaled.sigmoid().mul_(gate);
  if (d_out.defined()) {
    every_other(d_x, 0).copy_(
        at::silu_backward(up.mul(d_out), scaled).masked_fill_(every_other(input, 0).gt(limit), 0));
    every_other(d_x, 1).copy_(
        gated.mul(d_out).masked_fill_(every_other(input, 1).abs().gt(limit), 0));
  }
  out.copy_(gated.mul_(up));
}

// With d_out and d_x absent, the forward pass alone.
void run(Activation kind, Clamping clamping, const Tensor& x, const Tensor& out,
         const Tensor& d_out, const Tensor& d_x) {
  expect_rows("activate", "the result", out, x.size(0), out.size(1), x.scalar_type());
  expect_rows("activate", "x", x, x.size(0), out.size(1) * inputs_per_output(kind));
  if (kind == Activation::kClampedSwiGlu) {
    run_clamped(clamping, x, out, d_out, d_x);
    return;
  }
  const Operation operation = kind == Activation::kSwiGlu ? Operation::kSwiGlu : Operation::kGelu;
  if (const Kernels* kernels = kernels_for(operation, {x, out, d_out, d_x})) {
    const auto kernel = kind == Activation::kSwiGlu ? kernels->swiglu : kernels->gelu;
    kernel({to_matrix(x), to_matrix(out), to_matrix(d_out), to_matrix(d_x)});
    return;
  }
  const Tensor input = x.to(at::kFloat);
  const Tensor d_y = d_out.defined() ? d_out.to(at::kFloat) : d_out;
  if (kind == Activation::kGelu) {
    if (d_y.defined()) d_x.copy_(at::gelu_backward(d_y, input, "tanh"));
    out.copy_(at::gelu(input, "tanh"));
    return;
  }
  const std::vector<Tensor> gate_up = input.chunk(2, 1);
  const Tensor silu = at::silu(gate_up[0]);
  if (d_y.defined()) {
    d_x.copy_(at::cat({at::silu_backward(d_y.mul(gate_up[1]), gate_up[0]), d_y.mul(silu)}, 1));
  }
  out.copy_(silu.mul(gate_up[1]));
}

}  // namespace

Tensor activate(Activation kind, const Tensor& x, Clamping clamping) {
  Tensor out = new_rows(x, x.size(1) / inputs_per_output(kind));
  run(kind, clamping, x, out, {}, {});
  return out;
}

Tensor activate_backward(Activation kind, const Tensor& x, const Tensor& d_out, Clamping clamping) {
  Tensor d_x = new_rows(x, x.size(1));
  run(kind, clamping, x, d_out, d_out, d_x);
  return d_x;
}

}  // namespace headrace
