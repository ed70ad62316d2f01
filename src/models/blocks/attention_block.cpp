#include "models/blocks/attention_block.h"

#include "ops/attention/attention_sinks.h"
#include "ops/attention/rope.h"
#include "ops/nn/activation.h"

namespace headrace {

AttentionBlock::AttentionBlock(ResidualFrame frame, const Spec& spec)
    : ResidualBlock(std::move(frame)), spec_(spec) {
  add_parameters(spec.q_norm);
  add_parameters(spec.k_norm);
  add_parameters({spec.sinks});
}

// Sizes and costs.

int64_t AttentionBlock::sinks_bytes(int64_t tokens) const {
  return has_sinks() ? sinks_workspace_bytes(tokens, q_width()) : 0;
}

// Of the copies that attention's inputs and its gates take.
int64_t AttentionBlock::prepared_width() const {
  return (has_qk_norm() ? q_width() + 2 * kv_width() : 0) + (spec_.is_gated ? 2 * q_width() : 0);
}

std::vector<Edge> AttentionBlock::edges() const {
  return frame().with_branch(
      {{"qkv", projected_width()}, {"attended", q_width()}, {"lse", spec_.heads.heads, true}});
}

std::vector<BypassUse> AttentionBlock::bypasses() const {
  return spec_.shared ? std::vector{*spec_.shared} : std::vector<BypassUse>();
}

int64_t AttentionBlock::workspace_bytes(int64_t tokens, const Method& method) const {
  const int64_t heads = spec_.heads.heads;
  const int64_t columns = q_width() + std::max(projected_width(), q_width() + 2 * kv_width()) +
                          prepared_width() + (spec_.is_gated ? q_width() : 0);
  return tokens * columns * size_of(method.precision) + tokens * heads * kNormFacts * 4 +
         std::max(attention_workspace_bytes(tokens, heads, spec_.shape.head_dim, method),
                  sinks_bytes(tokens)) +
         frame().workspace_bytes(tokens, method, q_width());
}

int64_t AttentionBlock::forward_workspace_bytes(int64_t tokens, const Method& method) const {
  return tokens * prepared_width() * size_of(method.precision) +
         (method.on_gpu || method.references ? sinks_bytes(tokens) : 0) +
         frame().workspace_bytes(tokens, method, q_width());
}

BlockWork AttentionBlock::work(const Rows& rows) const {
  const int64_t window = spec_.shape.window;
  int64_t keys = window > 0 && window < rows.example_tokens
                     ? window - window * window / (2 * rows.example_tokens)
                     : (rows.example_tokens + 1) / 2;
  if (spec_.shape.mask == Mask::kNone) keys = rows.example_tokens;
  const Work attending =
      Work::attention(rows.tokens * spec_.heads.heads, keys, spec_.shape.head_dim);
  const Work rotating = Work::sweep(rows.tokens * projected_width() * (has_qk_norm() ? 4 : 2), 2);
  BlockWork work = frame().work(rows, q_width());
  work.forward += attending + rotating;
  work.recompute += attending + rotating;
  work.backward += attending * Work::kAttentionBackward + rotating * (has_qk_norm() ? 3 : 1);
  return work;
}

// The arithmetic.

Tensor AttentionBlock::half_of_heads(const Tensor& projected, int64_t half) const {
  return projected.narrow(1, 0, 2 * q_width())
      .unflatten(1, {-1, 2, spec_.shape.head_dim})
      .select(2, half);
}

Tensor AttentionBlock::gates_of(const Tensor& projected) const {
  return half_of_heads(projected, 1).flatten(1);
}

// Views, but for a copy of queries that have gates between them. What is not projected is absent.
Qkv AttentionBlock::split(const Tensor& projected) const {
  const int64_t first = spec_.is_gated ? 2 * q_width() : q_width();
  Qkv qkv{spec_.is_gated ? half_of_heads(projected, 0).flatten(1)
                         : columns_of(projected, 0, first)};
  if (borrows()) return qkv;
  qkv.k = columns_of(projected, first, kv_width());
  qkv.v = spec_.values_are_keys ? qkv.k : columns_of(projected, first + kv_width(), kv_width());
  return qkv;
}

void AttentionBlock::rotate(const Context& context, const Qkv& qkv, bool backward) const {
  if (context.rope_tables().empty()) return;
  const Tensor& table = context.rope_tables()[spec_.rope];
  const Rotation rotation = backward ? Rotation::kBackward : Rotation::kForward;
  rope(qkv.q, table, spec_.shape.head_dim, rotation);
  if (!borrows()) rope(qkv.k, table, spec_.shape.head_dim, rotation);
}

// The saved q and k are rotated already, unless a norm comes first. Its gradient needs them raw.
Qkv AttentionBlock::attention_inputs(const Operands& in) const {
  Qkv qkv = split(in.edges[0]);
  if (!has_qk_norm()) return qkv;
  qkv.q = norm(qkv.q, in.weights[spec_.q_norm], frame().form);
  if (borrows()) {
    const Qkv shared = split_qkv(in.bypassed[0], 0);
    qkv = {qkv.q, shared.k, shared.v};
  } else {
    qkv.k = norm(qkv.k, in.weights[spec_.k_norm], frame().form);
  }
  if (spec_.normalises_values && !borrows()) {
    qkv.v = norm(qkv.v, no_scale(qkv.v, spec_.shape.head_dim), {frame().form.epsilon, 1});
  }
  rotate(in.context, qkv, false);
  return qkv;
}

// In place. Where values are keys, both gradients end in the keys'.
void AttentionBlock::inputs_backward(const Operands& in, const Qkv& d_qkv) const {
  if (spec_.shared) {
    const Qkv d_shared = split_qkv(in.d_bypassed[0], 0);
    const Qkv& to = borrows() ? d_shared : d_qkv;
    const Qkv& from = borrows() ? d_qkv : d_shared;
    to.k.add_(from.k);
    to.v.add_(from.v);
  }
  rotate(in.context, d_qkv, true);
  if (!has_qk_norm()) return;
  const Qkv raw = split(in.edges[0]);
  norm_backward(raw.q, in.weights[spec_.q_norm], frame().form, d_qkv.q, d_qkv.q);
  if (borrows()) return;
  norm_backward(raw.k, in.weights[spec_.k_norm], frame().form, d_qkv.k, d_qkv.k);
  if (spec_.normalises_values) {
    norm_backward(raw.v, no_scale(raw.v, spec_.shape.head_dim), {frame().form.epsilon, 1}, d_qkv.v,
                  d_qkv.v);
  }
  if (spec_.values_are_keys) d_qkv.k.add_(d_qkv.v);
}

void AttentionBlock::forward(const Operands& in, const Tensor& output) const {
  const Tensor& projected = in.edges[0];
  const Attended attended{in.edges[1], in.edges[2]};
  frame().project_in(in);
  {
    const Qkv qkv = attention_inputs(in);
    if (!has_qk_norm()) rotate(in.context, qkv, false);
    if (spec_.shared && !borrows() && in.bypassed[0].defined()) {
      const Qkv shared = split_qkv(in.bypassed[0], 0);
      shared.k.copy_(qkv.k);
      shared.v.copy_(qkv.v);
    }
    in.context.attend(spec_.shape, qkv, attended);
  }
  if (has_sinks()) add_sinks(in.weights[spec_.sinks], attended);
  if (!frame().needs_out(output)) return;
  frame().project_out(in,
                      spec_.is_gated
                          ? apply_curve({Curve::kSigmoid}, {gates_of(projected), attended.out})
                          : attended.out,
                      output);
}

void AttentionBlock::backward(const Operands& in, const Tensor& d_hidden) const {
  const Tensor& projected = in.edges[0];
  const Attended attended{in.edges[1], in.edges[2]};
  const Tensor d_projected = new_rows(d_hidden, projected_width());
  const Tensor d_attended = new_rows(d_hidden, q_width());
  const LinearBackward out = frame().project_out_backward(in, d_hidden);
  if (spec_.is_gated) {
    // First the gradient of the gated result, and then that result itself.
    const Tensor gated = new_rows(d_hidden, q_width());
    const Tensor gates = gates_of(projected);
    const Tensor d_gates = new_rows(d_hidden, q_width());
    out.to_input(gated);
    curve_backward({Curve::kSigmoid}, {gates, attended.out}, gated, {d_gates, d_attended});
    out.to_weights(gated);
    half_of_heads(d_projected, 1).copy_(d_gates.unflatten(1, {-1, spec_.shape.head_dim}));
  } else {
    out.to_weights(attended.out);
    out.to_input(d_attended);
  }
  if (has_sinks()) sinks_backward(in.weights[spec_.sinks], attended, d_attended);
  Qkv d_qkv = split(d_projected);
  if (borrows()) d_qkv.k = new_rows(d_hidden, kv_width());
  if (borrows() || spec_.values_are_keys) d_qkv.v = new_rows(d_hidden, kv_width());
  in.context.attend_backward(spec_.shape, attention_inputs(in), attended, d_attended, d_qkv);
  inputs_backward(in, d_qkv);
  if (spec_.is_gated) {
    half_of_heads(d_projected, 0).copy_(d_qkv.q.unflatten(1, {-1, spec_.shape.head_dim}));
  }
  frame().project_in_backward(in.weights, in.input, d_projected, d_hidden);
}

}  // namespace headrace
