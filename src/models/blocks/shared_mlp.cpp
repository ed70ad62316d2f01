#include "models/blocks/shared_mlp.h"

#include "base/sizes.h"

namespace headrace {

std::vector<AffineIds> SharedMlp::parameters() const {
  std::vector<AffineIds> ids = frame.parameters();
  ids.insert(ids.end(), {own_norm, experts_norm});
  return ids;
}

int64_t SharedMlp::workspace_bytes(int64_t tokens, const Method& method, bool backward) const {
  const int64_t width = frame.projected_width() + 16 + 3 * inner_width() + 4 * frame.hidden;
  return tokens * width * (backward ? 2 : 1) * size_of(method.precision) +
         frame.workspace_bytes(tokens, method, inner_width());
}

BlockWork SharedMlp::work(const Rows& rows) const {
  const BlockWork own = frame.work(rows, inner_width());
  return {.forward = own.forward, .backward = own.recompute + own.backward};
}

// The gate's one column must not leave the rows at odd addresses.
Tensor SharedMlp::project(const Weights& weights, const Tensor& input) const {
  const int64_t width = frame.projected_width();
  Tensor projected = new_rows(input, round_up(width, 16)).narrow(1, 0, width);
  frame.project_in(weights, input, projected);
  return projected;
}

// `out` has no bias, so the gate may come before it.
Gated SharedMlp::gating(const Tensor& projected) const {
  const Tensor inner = activate(activation, projected.narrow(1, 0, ungated_width()));
  if (!is_gated) return {{}, inner};
  return {projected.slice(1, ungated_width()).expand_as(inner).contiguous(), inner};
}

Tensor SharedMlp::inner_of(const Tensor& projected) const {
  const Gated in = gating(projected);
  return is_gated ? apply_curve({Curve::kSigmoid}, in) : in.factor;
}

std::pair<Tensor, Tensor> SharedMlp::branch_of(const Weights& weights, const Tensor& projected,
                                               const Tensor& sum) const {
  const Tensor own = new_rows(projected, frame.hidden);
  linear(inner_of(projected), weights[frame.out], own);
  return {own, norm(own, weights[own_norm], frame.form)
                   .add_(norm(sum.to(own.scalar_type()), weights[experts_norm], frame.form))};
}

void SharedMlp::forward(const Weights& weights, const Tensor& input, const Tensor& sum,
                        const Tensor& output) const {
  const Tensor projected = project(weights, input);
  if (needs_sum()) {
    frame.join(weights, input, branch_of(weights, projected, sum).second, output);
    return;
  }
  linear(inner_of(projected), weights[frame.out], sum, sum);
  output.copy_(sum.add_(input));
}

void SharedMlp::backward(const Weights& weights, const Tensor& input, const Tensor& sum,
                         const Tensor& d_hidden, const Tensor& d_sum) const {
  const Tensor projected = project(weights, input);
  Tensor d_own = d_hidden;
  if (needs_sum()) {
    const auto [own, branch] = branch_of(weights, projected, sum);
    d_own = frame.join_backward(weights, branch, d_hidden);
    norm_backward(sum, weights[experts_norm], frame.form, d_own, d_sum);
    norm_backward(own, weights[own_norm], frame.form, d_own, d_own);
  } else {
    d_sum.copy_(d_hidden);
  }
  const LinearBackward out(d_own, weights[frame.out]);
  out.to_weights(inner_of(projected));
  Tensor d_inner = new_rows(input, inner_width());
  out.to_input(d_inner);
  const Tensor d_projected = projected.new_empty_strided(projected.sizes(), projected.strides());
  if (is_gated) {
    const Gated d_in{new_rows(input, inner_width()), new_rows(input, inner_width())};
    curve_backward({Curve::kSigmoid}, gating(projected), d_inner, d_in);
    d_projected.slice(1, ungated_width()).copy_(d_in.x.sum(1, true));
    d_inner = d_in.factor;
  }
  d_projected.narrow(1, 0, ungated_width())
      .copy_(activate_backward(activation, projected.narrow(1, 0, ungated_width()), d_inner));
  frame.project_in_backward(weights, input, d_projected, d_hidden);
}

}  // namespace headrace
