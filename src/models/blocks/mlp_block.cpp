#include "models/blocks/mlp_block.h"

#include "ops/linear/linear.h"

namespace headrace {

int64_t MlpBlock::workspace_bytes(int64_t tokens, const Method& method) const {
  return tokens * (inner_width() + projected_width()) * size_of(method.precision) +
         frame().workspace_bytes(tokens, method, inner_width());
}

int64_t MlpBlock::forward_workspace_bytes(int64_t tokens, const Method& method) const {
  return tokens * inner_width() * size_of(method.precision) +
         frame().workspace_bytes(tokens, method, inner_width());
}

BlockWork MlpBlock::work(const Rows& rows) const {
  const Work activating = Work::sweep(rows.tokens * (projected_width() + inner_width()));
  BlockWork work = frame().work(rows, inner_width());
  work.forward += activating;
  work.backward += activating * 2;
  return work;
}

void MlpBlock::forward(const Call& /*call*/, const Weights& weights, const Context& /*context*/,
                       const Activations& activations, const Tensor& output) const {
  const Tensor& projected = activations.edges[0];
  frame().project_in(weights, activations.input, projected);
  if (!frame().needs_out(output)) return;
  frame().project_out(weights, activate(activation_, projected), activations, output);
}

void MlpBlock::backward(const Call& /*call*/, const Weights& weights, const Context& /*context*/,
                        const Activations& activations, const Tensor& d_hidden) const {
  const LinearBackward out(frame().join_backward(weights, activations.edges.back(), d_hidden),
                           weights[frame().out]);
  // First the gradient of the activation's result, and then that result itself.
  const Tensor inner = new_rows(d_hidden, inner_width());
  out.to_input(inner);
  const Tensor d_projected = activate_backward(activation_, activations.edges[0], inner);
  out.to_weights(inner);
  frame().project_in_backward(weights, activations.input, d_projected, d_hidden);
}

}  // namespace headrace
