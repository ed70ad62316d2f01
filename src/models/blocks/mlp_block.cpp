#include "models/blocks/mlp_block.h"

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

void MlpBlock::forward(const Operands& in, const Tensor& output) const {
  const Tensor& projected = in.edges[0];
  frame().project_in(in);
  if (!frame().needs_out(output)) return;
  frame().project_out(in, activate(activation_, projected), output);
}

void MlpBlock::backward(const Operands& in, const Tensor& d_hidden) const {
  const LinearBackward out = frame().project_out_backward(in, d_hidden);
  // First the gradient of the activation's result, and then that result itself.
  const Tensor inner = new_rows(d_hidden, inner_width());
  out.to_input(inner);
  const Tensor d_projected = activate_backward(activation_, in.edges[0], inner);
  out.to_weights(inner);
  frame().project_in_backward(in.weights, in.input, d_projected, d_hidden);
}

}  // namespace headrace
