#include "models/blocks/cross_attention_block.h"

namespace headrace {

CrossAttentionBlock::CrossAttentionBlock(ResidualFrame frame, const Spec& spec)
    : ResidualBlock(std::move(frame)), spec_(spec) {
  add_parameters(spec.keys);
  add_parameters(spec.values);
}

int64_t CrossAttentionBlock::workspace_bytes(int64_t tokens, const Method& method) const {
  return 2 * tokens * width() * size_of(method.precision) +
         attention_workspace_bytes(tokens, spec_.heads.heads, spec_.heads.head_dim, method) +
         frame().workspace_bytes(tokens, method, width());
}

// Keys and values, and their gradients.
int64_t CrossAttentionBlock::encoder_workspace_bytes(int64_t rows, const Method& method) const {
  return 4 * rows * width() * size_of(method.precision) +
         std::max(attention_workspace_bytes(rows, spec_.heads.heads, spec_.heads.head_dim, method),
                  linear_workspace_bytes(rows, width(), width(), method));
}

BlockWork CrossAttentionBlock::work(const Rows& rows) const {
  const Work projecting =
      rows.encoder_rows > 0 ? Work::product(rows.encoder_rows, 2 * width(), width()) : Work();
  const Work attending =
      Work::attention(rows.tokens * spec_.heads.heads, rows.seen_rows, spec_.heads.head_dim);
  BlockWork work = frame().work(rows, width());
  work.forward += projecting + attending;
  work.recompute += projecting + attending;
  work.backward +=
      projecting * (rows.adapter_rank > 0 ? 2 : 3) + attending * Work::kAttentionBackward;
  return work;
}

// A rank that has no example has no features either.
Tensor CrossAttentionBlock::encoder_keys(const Weights& weights, const Tensor& features) const {
  Tensor joined = new_rows(features, 2 * width());
  if (features.size(0) == 0) return joined;
  const Qkv own = split_qkv(joined, 0);
  linear(features, weights[spec_.keys], own.k);
  linear(features, weights[spec_.values], own.v);
  return joined;
}

Qkv CrossAttentionBlock::attention_inputs(const Operands& in) const {
  const Qkv own = split_qkv(encoder_keys(in.weights, in.bypassed[0]), 0);
  return {in.edges[0], own.k, own.v};
}

void CrossAttentionBlock::forward(const Operands& in, const Tensor& output) const {
  const Tensor& q = in.edges[0];
  const Attended attended{in.edges[1], in.edges[2]};
  frame().project_in(in);
  if (in.bypassed[0].defined()) {
    attention(shape(), in.context.across(), attention_inputs(in), attended);
  } else {
    in.context.attend(shape(), {q, q, q}, attended);  // It stores nothing, so only q is read.
  }
  if (frame().needs_out(output)) frame().project_out(in, attended.out, output);
}

void CrossAttentionBlock::backward(const Operands& in, const Tensor& d_hidden) const {
  const Tensor& features = in.bypassed[0];
  const Tensor& d_features = in.d_bypassed[0];
  const Attended attended{in.edges[1], in.edges[2]};
  const Tensor d_attended = new_rows(d_hidden, width());
  const LinearBackward out = frame().project_out_backward(in, d_hidden);
  out.to_weights(attended.out);
  out.to_input(d_attended);

  const Qkv d_qkv{new_rows(d_hidden, width()), new_rows(features, width()),
                  new_rows(features, width())};
  attention_backward(shape(), in.context.across(), attention_inputs(in), attended, d_attended,
                     d_qkv);
  for (const auto& [d_own, ids] : {std::pair(d_qkv.k, spec_.keys), {d_qkv.v, spec_.values}}) {
    if (features.size(0) == 0) continue;
    const LinearBackward projection(d_own, in.weights[ids]);
    projection.to_weights(features);
    if (d_features.defined()) projection.to_input(d_features, d_features);
  }
  frame().project_in_backward(in.weights, in.input, d_qkv.q, d_hidden);
}

}  // namespace headrace
