#include "models/residual_block.h"

#include "ops/linear.h"
#include "ops/norm.h"

namespace headrace {

ResidualBlock::ResidualBlock(Frame frame)
    : Block(frame.name, {frame.norm, frame.out}), frame_(std::move(frame)) {
  for (const Projection& projection : frame_.in) {
    add_parameters(projection.ids);
    projected_width_ += projection.width;
  }
}

void ResidualBlock::project_in(const Weights& weights, const Tensor& input,
                               const Tensor& projected) const {
  const Tensor normed = norm(input, weights[frame_.norm], frame_.epsilon);
  int64_t column = 0;
  for (const auto& [ids, width] : frame_.in) {
    linear(normed, weights[ids], projected.narrow(1, column, width));
    column += width;
  }
}

void ResidualBlock::project_in_backward(const Weights& weights, const Tensor& input,
                                        const Tensor& d_projected, const Tensor& d_hidden) const {
  const Tensor normed = norm(input, weights[frame_.norm], frame_.epsilon);
  const Tensor d_normed = new_rows(input, frame_.hidden, DType::kF32);
  int64_t column = 0;
  for (const auto& [ids, width] : frame_.in) {
    const Tensor d_out = d_projected.narrow(1, column, width);
    linear_input_gradient(d_out, weights[ids], d_normed, column == 0 ? Tensor() : d_normed);
    linear_weight_gradient(d_out, weights[ids], normed);
    column += width;
  }
  norm_backward(input, weights[frame_.norm], frame_.epsilon, d_normed, d_hidden, d_hidden);
}

int64_t ResidualBlock::frame_workspace_bytes(int64_t tokens, const Method& method,
                                             int64_t mixed_width) const {
  int64_t widest = mixed_width;
  for (const Projection& projection : frame_.in) widest = std::max(widest, projection.width);
  return tokens * frame_.hidden * (size_of(method.precision) + 4) +
         norm_workspace_bytes(tokens, frame_.hidden) +
         std::max(linear_workspace_bytes(tokens, widest, frame_.hidden, method),
                  method.reference_bytes(tokens * std::max(projected_width_, frame_.hidden)));
}

BlockWork ResidualBlock::frame_work(int64_t tokens, int64_t mixed_width) const {
  const Work normalising = Work::sweep(tokens * frame_.hidden * 2);
  Work in;
  for (const Projection& projection : frame_.in) {
    in += Work::product(tokens, projection.width, frame_.hidden);
  }
  const Work out = Work::product(tokens, frame_.hidden, mixed_width);
  return {.forward = normalising + in + out,
          .recompute = normalising + in,
          .backward = normalising * 4 + (in + out) * 2};
}

}  // namespace headrace
