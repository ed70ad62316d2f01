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
    const LinearBackward backward(d_projected.narrow(1, column, width), weights[ids]);
    backward.to_input(d_normed, column == 0 ? Tensor() : d_normed);
    backward.to_weights(normed);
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

BlockWork ResidualBlock::frame_work(const Rows& rows, int64_t mixed_width) const {
  const Work normalising = Work::sweep(rows.tokens * frame_.hidden * 2);
  BlockWork work{normalising, normalising, normalising * 4};
  const auto add = [&](int64_t out, int64_t in) {
    const Work product = Work::product(rows.tokens, out, in);
    if (rows.adapter_rank == 0) {
      work.backward += product * 2;
      return product;
    }
    const Work down = Work::product(rows.tokens, rows.adapter_rank, in);
    const Work up = Work::product(rows.tokens, out, rows.adapter_rank);
    work.backward += product + down * 3 + up * 2;
    return product + down + up;
  };
  for (const Projection& projection : frame_.in) {
    work.recompute += add(projection.width, frame_.hidden);
  }
  work.forward = work.recompute + add(frame_.hidden, mixed_width);
  return work;
}

}  // namespace headrace
