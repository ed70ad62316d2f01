#include "table/row_adam.h"

#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>

#include <cmath>

#include "ops/linear/typed_product.h"
#include "table/distinct_rows.h"

namespace headrace {
namespace {

Shape shape_of_moments(const Table& weights) {
  if (weights.type() != at::kFloat) {
    refuse("only a float32 table can be trained, and this one is {}", name_of(weights.type()));
  }
  return {weights.capacity(), 2, weights.row_bytes() / 4};
}

}  // namespace

std::unique_ptr<Table> make_moments(const Table& weights, const TableOptions& options) {
  return std::make_unique<Table>(shape_of_moments(weights), at::kFloat, options);
}

void update_rows(Table& weights, Table& moments, const Tensor& indices, const Tensor& gradients,
                 AdamWStep step) {
  const Shape wanted = shape_of_moments(weights);
  if (moments.shape_of(moments.size()) != wanted || moments.type() != at::kFloat) {
    refuse("expected moments as float32 {}, got {} {}", wanted, name_of(moments.type()),
           moments.shape_of(moments.size()));
  }
  if (indices.numel() == 0) return;
  const Tensor all = weights.checked(indices);
  const DistinctRows distinct(indices_in(all));
  const Tensor rows = to_tensor(distinct.rows, c10::kCPU);
  const Tensor sums = at::zeros({rows.numel(), wanted[2]}, at::kFloat);
  move_rows(gradients.to(c10::kCPU, at::kFloat).contiguous().view({all.numel(), wanted[2]}),
            {.scatter = to_tensor(distinct.places, c10::kCPU)}, sums);

  const Tensor values = weights.gather(rows);
  const Tensor both = moments.gather(rows).transpose(0, 1).contiguous();
  // SparseAdam adds epsilon before it corrects the second moment's bias, and AdamW after.
  step.epsilon /= std::sqrt(1 - std::pow(step.beta2, step.step));
  adamw(step, sums.view(-1), values.view(-1),
        {.first_moment = both[0].view(-1), .second_moment = both[1].view(-1)});
  moments.write(rows, both.transpose(0, 1));
  weights.write(rows, values);
}

}  // namespace headrace
