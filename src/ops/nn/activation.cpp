#include "ops/nn/activation.h"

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

// A curve's values and slopes.
std::pair<Tensor, Tensor> on_curve(CurveShape shape, const Tensor& x) {
  const Tensor ones = x.new_ones({}).expand_as(x);
  if (shape.curve == Curve::kSilu) return {at::silu(x), at::silu_backward(ones, x)};
  if (shape.curve == Curve::kGelu) return {at::gelu(x, "tanh"), at::gelu_backward(ones, x, "tanh")};
  if (shape.curve == Curve::kExactGelu) return {at::gelu(x), at::gelu_backward(ones, x)};
  if (shape.curve == Curve::kRelu) return {x.relu(), x.gt(0).to(at::kFloat)};
  if (shape.curve == Curve::kSigmoid) {
    const Tensor open = x.sigmoid();
    return {open, ones.sub(open).mul_(open)};
  }
  const Tensor share = x.div(shape.limit).tanh_();
  return {share.mul(shape.limit), ones.sub(share.square())};
}

// With d_out and d_in absent, the forward pass alone.
void run_curve(CurveShape shape, const Gated& in, const Tensor& out, const Tensor& d_out,
               const Gated& d_in) {
  for (const Tensor& tensor : {in.x, in.factor, out, d_in.x, d_in.factor}) {
    expect_rows("activate", "an argument", tensor, out.size(0), out.size(1), out.scalar_type());
  }
  const Operation operation = in.factor.defined() ? Operation::kSwiGlu : Operation::kGelu;
  if (const Kernels* kernels =
          kernels_for(operation, {in.x, in.factor, out, d_in.x, d_in.factor})) {
    kernels->activate({to_matrix(in.x), to_matrix(out), to_matrix(d_out), to_matrix(d_in.x),
                       to_matrix(in.factor), to_matrix(d_in.factor), shape.curve, shape.limit});
    return;
  }
  const auto [value, slope] = on_curve(shape, in.x.to(at::kFloat));
  const auto scaled = [&](const Tensor& own) {
    return in.factor.defined() ? own.mul_(in.factor) : own;
  };
  if (d_out.defined()) d_in.x.copy_(scaled(slope).mul_(d_out));
  if (d_in.factor.defined()) d_in.factor.copy_(value.mul(d_out));
  out.copy_(scaled(value));
}

Curve curve_of(Activation kind) {
  if (kind == Activation::kSwiGlu) return Curve::kSilu;
  if (kind == Activation::kExactGelu) return Curve::kExactGelu;
  return kind == Activation::kRelu ? Curve::kRelu : Curve::kGelu;
}

void run(Activation kind, Clamping clamping, const Tensor& x, const Tensor& out,
         const Tensor& d_out, const Tensor& d_x) {
  const int64_t width = out.size(1);
  expect_rows("activate", "the result", out, x.size(0), width, x.scalar_type());
  expect_rows("activate", "x", x, x.size(0), width * inputs_per_output(kind));
  if (kind == Activation::kClampedSwiGlu) {
    run_clamped(clamping, x, out, d_out, d_x);
    return;
  }
  const auto split = [&](const Tensor& all) {
    if (!all.defined() || inputs_per_output(kind) == 1) return Gated{all};
    return Gated{columns_of(all, 0, width), columns_of(all, width, width)};
  };
  run_curve({curve_of(kind)}, split(x), out, d_out, split(d_x));
}

}  // namespace

Tensor apply_curve(CurveShape shape, const Gated& in, Tensor out) {
  if (!out.defined()) out = new_rows(in.x, in.x.size(1));
  run_curve(shape, in, out, {}, {});
  return out;
}

void curve_backward(CurveShape shape, const Gated& in, const Tensor& d_out, const Gated& d_in) {
  run_curve(shape, in, d_out, d_out, d_in);
}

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
