#include "ops/activation.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "ops/kernel_choice.h"

namespace headrace {
namespace {

// With d_out and d_x absent, the forward pass alone.
void run(Activation kind, const Tensor& x, const Tensor& out, const Tensor& d_out,
         const Tensor& d_x) {
  expect_rows("activate", "the result", out, x.size(0), out.size(1), x.scalar_type());
  expect_rows("activate", "x", x, x.size(0), out.size(1) * inputs_per_output(kind));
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

Tensor activate(Activation kind, const Tensor& x) {
  Tensor out = new_rows(x, x.size(1) / inputs_per_output(kind));
  run(kind, x, out, {}, {});
  return out;
}

Tensor activate_backward(Activation kind, const Tensor& x, const Tensor& d_out) {
  Tensor d_x = new_rows(x, x.size(1));
  run(kind, x, d_out, d_out, d_x);
  return d_x;
}

}  // namespace headrace
