#include "ops/nn/norm.h"

#include "base/error.h"
#include "base/sizes.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

void check(const Tensor& x, const Affine& affine, std::initializer_list<Tensor> like_x) {
  const int64_t width = affine.weight.value.numel();
  HEADRACE_CHECK(x.dim() == 2 && x.size(1) % width == 0,
                 "norm: expected rows of a multiple of {} values, got {}", width,
                 c10::str(x.sizes()));
  for (const Tensor& vector : {affine.weight.value, affine.bias.value}) {
    HEADRACE_CHECK(!vector.defined() || (vector.sizes() == at::IntArrayRef(width) &&
                                         vector.is_contiguous() && vector.dtype() == x.dtype()),
                   "norm: expected a parameter of {} [{}], got {} {}", x.toString(), width,
                   vector.toString(), c10::str(vector.sizes()));
  }
  for (const Tensor& tensor : like_x) {
    expect_rows("norm", "an activation", tensor, x.size(0), x.size(1), x.scalar_type());
  }
}

NormArgs kernel_args(const Tensor& x, const Affine& affine, NormForm form) {
  return {to_matrix(x), to_matrix(affine.weight.value), to_matrix(affine.bias.value), form.epsilon,
          form.offset};
}

Tensor as_vectors(const Tensor& x, const Affine& affine) {
  return x.to(at::kFloat).reshape({-1, affine.weight.value.numel()});
}

// The normalised vectors, and what each was multiplied by.
std::pair<Tensor, Tensor> normalise(const Tensor& x, const Affine& affine, NormForm form) {
  Tensor vectors = as_vectors(x, affine);
  if (affine.bias.value.defined()) vectors = vectors.sub(vectors.mean(1, true));
  const Tensor scale = vectors.square().mean(1, true).add(form.epsilon).rsqrt();
  return {vectors.mul(scale), scale};
}

Tensor scale_of(const Affine& affine, NormForm form) {
  return affine.weight.value.to(at::kFloat).add(form.offset);
}

void add_to_sink(const Weight& weight, const Tensor& terms) {
  if (weight.gradient != nullptr) weight.gradient->for_adding().add_(terms.sum(0));
}

}  // namespace

Affine no_scale(const Tensor& like, int64_t width) { return {{like.new_zeros({width})}}; }

Tensor norm(const Tensor& x, const Affine& affine, NormForm form, Tensor out) {
  if (!out.defined()) out = new_rows(x, x.size(1));
  check(x, affine, {x, out});
  if (const Kernels* kernels =
          kernels_for(Operation::kNorm, {x, affine.weight.value, affine.bias.value, out})) {
    kernels->norm(kernel_args(x, affine, form), to_matrix(out));
    return out;
  }
  const Tensor result = normalise(x, affine, form).first.mul(scale_of(affine, form));
  if (affine.bias.value.defined()) result.add_(affine.bias.value);
  return out.copy_(result.view(x.sizes()));
}

void norm_backward(const Tensor& x, const Affine& affine, NormForm form, const Tensor& d_out,
                   const Tensor& d_x, const Tensor& addend) {
  check(x, affine, {x, d_x, addend});
  expect_rows("norm", "d_out", d_out, x.size(0), x.size(1));
  if (const Kernels* kernels = kernels_for(
          Operation::kNorm, {x, affine.weight.value, affine.bias.value, d_out, d_x, addend})) {
    const int64_t width = affine.weight.value.numel();
    const Tensor facts = x.new_empty({x.is_cpu() ? 0 : x.numel() / width, kNormFacts}, at::kFloat);
    const Tensor sums = x.new_empty({ceil_div(x.size(0), kNormRowsPerSum), 2, width}, at::kFloat);
    kernels->norm_backward(kernel_args(x, affine, form),
                           {to_matrix(d_out), to_matrix(addend), to_matrix(d_x),
                            sums.data_ptr<float>(), facts.data_ptr<float>()});
    add_to_sink(affine.weight, sums.select(1, 0));
    add_to_sink(affine.bias, sums.select(1, 1));
    return;
  }
  const auto [unit, scale] = normalise(x, affine, form);
  const Tensor d_y = as_vectors(d_out, affine);
  add_to_sink(affine.weight, d_y.mul(unit));
  add_to_sink(affine.bias, d_y);
  const Tensor d_unit = d_y.mul(scale_of(affine, form));
  const Tensor inner = d_unit.sub(unit.mul(d_unit.mul(unit).mean(1, true)));
  if (affine.bias.value.defined()) inner.sub_(d_unit.mean(1, true));
  const Tensor result = inner.mul(scale).view(x.sizes());
  d_x.copy_(addend.defined() ? result.add(addend) : result);
}

int64_t norm_workspace_bytes(int64_t rows, int64_t width) {
  return (ceil_div(rows, kNormRowsPerSum) * 2 + 1) * width * 4 + rows * kNormFacts * 4;
}

}  // namespace headrace
