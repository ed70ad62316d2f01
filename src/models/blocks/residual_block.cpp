#include "models/blocks/residual_block.h"

#include <ATen/ops/add.h>

#include "ops/linear/product.h"

namespace headrace {

void add_parts(std::span<const Projection> projections, const Weights& weights, Reach rows,
               std::vector<ProductPart>& parts) {
  int64_t column = 0;
  for (const auto& [ids, width] : projections) {
    parts.push_back({weights[ids], column, width, rows});
    column += width;
  }
}

ResidualBlock::ResidualBlock(ResidualFrame frame)
    : Block(frame.name, {}), frame_(std::move(frame)) {
  for (const AffineIds ids : frame_.parameters()) add_parameters(ids);
}

std::vector<AffineIds> ResidualFrame::parameters() const {
  std::vector<AffineIds> ids{norm, out};
  for (const Projection& projection : in) ids.push_back(projection.ids);
  ids.insert(ids.end(), {post_norm, {scale}, {branch_scale}});
  return ids;
}

int64_t ResidualFrame::projected_width() const {
  int64_t width = 0;
  for (const Projection& projection : in) width += projection.width;
  return width;
}

std::vector<Edge> ResidualFrame::with_branch(std::vector<Edge> saved) const {
  if (has_post_norm()) saved.push_back({"branch", hidden});
  return saved;
}

Tensor ResidualFrame::normalise(const Weights& weights, const Tensor& input) const {
  return norm.weight != kNoParameter ? headrace::norm(input, weights[norm], form) : input;
}

void ResidualFrame::project_in(const Weights& weights, const Tensor& input,
                               const Tensor& projected) const {
  std::vector<ProductPart> parts;
  parts.reserve(in.size());
  add_parts(in, weights, {}, parts);
  linear_together(normalise(weights, input), parts, projected);
}

void ResidualFrame::project_out(const Operands& own, const Tensor& mixed,
                                const Tensor& output) const {
  if (!has_post_norm()) {
    linear(mixed, own.weights[out], output, own.input);
    return;
  }
  linear(mixed, own.weights[out], own.edges.back());
  if (output.defined()) join(own.weights, own.input, own.edges.back(), output);
}

void ResidualFrame::join(const Weights& weights, const Tensor& input, const Tensor& branch,
                         const Tensor& output) const {
  Tensor sum = output;
  at::add_out(sum, input,
              branch_scale != kNoParameter ? branch.mul(weights[branch_scale].value)
                                           : headrace::norm(branch, weights[post_norm], form));
  if (scale != kNoParameter) sum.mul_(weights[scale].value);
}

Tensor ResidualFrame::join_backward(const Weights& weights, const Tensor& branch,
                                    const Tensor& d_hidden) const {
  if (!has_post_norm()) return d_hidden;
  if (branch_scale != kNoParameter) {
    const Weight factors = weights[branch_scale];
    if (factors.gradient != nullptr) {
      const Tensor sum = factors.gradient->for_adding().unsqueeze(0);
      multiply(branch.new_ones({1, branch.size(0)}), branch.mul(d_hidden), sum, sum);
    }
    return d_hidden.mul(factors.value);
  }
  if (scale != kNoParameter) d_hidden.mul_(weights[scale].value);
  Tensor d_branch = new_rows(d_hidden, hidden);
  norm_backward(branch, weights[post_norm], form, d_hidden, d_branch);
  return d_branch;
}

void ResidualFrame::project_in_backward(const Weights& weights, const Tensor& input,
                                        const Tensor& d_projected, const Tensor& d_hidden) const {
  const Tensor normed = normalise(weights, input);
  const Tensor d_normed = new_rows(input, hidden, DType::kF32);
  int64_t column = 0;
  for (const auto& [ids, width] : in) {
    const LinearBackward backward(d_projected.narrow(1, column, width), weights[ids]);
    backward.to_input(d_normed, column == 0 ? Tensor() : d_normed);
    backward.to_weights(normed);
    column += width;
  }
  if (norm.weight == kNoParameter) {
    d_hidden.copy_(d_normed.add_(d_hidden));
  } else {
    norm_backward(input, weights[norm], form, d_normed, d_hidden, d_hidden);
  }
}

int64_t ResidualFrame::workspace_bytes(int64_t tokens, const Method& method,
                                       int64_t mixed_width) const {
  int64_t widest = mixed_width;
  for (const Projection& projection : in) widest = std::max(widest, projection.width);
  return tokens * hidden * (size_of(method.precision) * (has_post_norm() ? 2 : 1) + 4) +
         norm_workspace_bytes(tokens, hidden) +
         std::max(linear_workspace_bytes(tokens, widest, hidden, method),
                  method.reference_bytes(tokens * std::max(projected_width(), hidden)));
}

BlockWork ResidualFrame::work(const Rows& rows, int64_t mixed_width) const {
  const Work normalising = Work::sweep(rows.tokens * hidden * 2);
  BlockWork work{normalising, normalising, normalising * 4};
  const auto add = [&](int64_t outputs, int64_t inputs) {
    const Work product = Work::product(rows.tokens, outputs, inputs);
    if (rows.adapter_rank == 0) {
      work.backward += product * 2;
      return product;
    }
    const Work down = Work::product(rows.tokens, rows.adapter_rank, inputs);
    const Work up = Work::product(rows.tokens, outputs, rows.adapter_rank);
    work.backward += product + down * 3 + up * 2;
    return product + down + up;
  };
  for (const Projection& projection : in) {
    work.recompute += add(projection.width, hidden);
  }
  work.forward = work.recompute + add(hidden, mixed_width);
  if (!has_post_norm()) return work;
  work.recompute = work.forward += normalising * 2;
  work.backward += normalising * 2;
  return work;
}

}  // namespace headrace
