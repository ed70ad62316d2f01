#include "ops/attention/rope.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "base/error.h"
#include "ops/kernel_choice.h"

namespace headrace {

Tensor rope_table(const Tensor& positions, std::span<const float> frequencies, float factor,
                  std::span<const int64_t> axes) {
  const Tensor table = new_rows(positions, 2 * std::ssize(frequencies), DType::kF32);
  const Tensor rates =
      at::tensor(at::ArrayRef<float>(frequencies.data(), frequencies.size()), table.options());
  // The angles are rounded to fp32, as those were with which the models were trained.
  const Tensor angles = positions.dim() == 1
                            ? positions.to(at::kFloat).outer(rates)
                            : positions.to(at::kFloat)
                                  .index_select(1, to_tensor(axes, positions.device()))
                                  .mul_(rates);
  table.narrow(1, 0, rates.size(0)).copy_(angles.cos());
  table.narrow(1, rates.size(0), rates.size(0)).copy_(angles.sin());
  return table.mul_(factor);
}

void rope(const Tensor& x, const Tensor& table, int64_t head_dim, Rotation rotation) {
  const int64_t width = table.size(1);
  HEADRACE_CHECK(width % 2 == 0 && width <= head_dim, "rope: cannot turn {} values of a head of {}",
                 width, head_dim);
  expect_rows("rope", "the table", table, x.size(0), width, at::kFloat);
  expect_rows("rope", "x", x, x.size(0), x.size(1) / head_dim * head_dim);
  if (const Kernels* kernels = kernels_for(Operation::kRope, {x, table})) {
    kernels->rope(to_matrix(x), to_matrix(table), head_dim, rotation == Rotation::kBackward);
    return;
  }
  const Tensor turned = x.unflatten(1, {-1, head_dim}).narrow(2, 0, width);
  const std::vector<Tensor> halves = turned.to(at::kFloat).chunk(2, 2);
  const std::vector<Tensor> angles = table.unsqueeze(1).chunk(2, 2);
  const Tensor& cos = angles[0];
  const Tensor sin = rotation == Rotation::kBackward ? angles[1].neg() : angles[1];
  turned.copy_(at::cat(
      {halves[0].mul(cos).sub(halves[1].mul(sin)), halves[1].mul(cos).add(halves[0].mul(sin))}, 2));
}

}  // namespace headrace
