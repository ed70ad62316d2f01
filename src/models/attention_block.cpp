#include "models/attention_block.h"

#include "ops/attention_sinks.h"
#include "ops/linear.h"
#include "ops/norm.h"
#include "ops/rope.h"

namespace headrace {
namespace {

void rotate(const Context& context, const Qkv& qkv, Rotation rotation) {
  if (!context.rope_table().defined()) return;
  rope(qkv.q, context.rope_table(), rotation);
  rope(qkv.k, context.rope_table(), rotation);
}

}  // namespace

AttentionBlock::AttentionBlock(Frame frame, const Spec& spec)
    : ResidualBlock(std::move(frame)), spec_(spec) {
  add_parameters(spec.q_norm);
  add_parameters(spec.k_norm);
  add_parameters({spec.sinks});
}

int64_t AttentionBlock::sinks_bytes(int64_t tokens) const {
  return has_sinks() ? sinks_workspace_bytes(tokens, q_width()) : 0;
}

std::vector<SavedTensor> AttentionBlock::saved() const {
  return {{"qkv", projected_width()}, {"attended", q_width()}, {"lse", spec_.heads, true}};
}

int64_t AttentionBlock::workspace_bytes(int64_t tokens, const Method& method) const {
  const int64_t columns = q_width() + projected_width() * (has_qk_norm() ? 2 : 1);
  return tokens * columns * size_of(method.precision) + tokens * spec_.heads * kNormFacts * 4 +
         std::max(attention_workspace_bytes(tokens, spec_.heads, spec_.shape.head_dim, method),
                  sinks_bytes(tokens)) +
         frame_workspace_bytes(tokens, method, q_width());
}

int64_t AttentionBlock::forward_workspace_bytes(int64_t tokens, const Method& method) const {
  return (has_qk_norm() ? tokens * projected_width() * size_of(method.precision) : 0) +
         (method.on_gpu || method.references ? sinks_bytes(tokens) : 0) +
         frame_workspace_bytes(tokens, method, q_width());
}

std::optional<CacheShape> AttentionBlock::cache_shape() const {
  const int64_t head_dim = spec_.shape.head_dim;
  return CacheShape{spec_.heads, (projected_width() - q_width()) / 2 / head_dim, head_dim};
}

BlockWork AttentionBlock::work(const Rows& rows) const {
  const int64_t window = spec_.shape.window;
  const int64_t keys = window > 0 && window < rows.example_tokens
                           ? window - window * window / (2 * rows.example_tokens)
                           : (rows.example_tokens + 1) / 2;
  const Work attending = Work::attention(rows.tokens * spec_.heads, keys, spec_.shape.head_dim);
  const Work rotating = Work::sweep(rows.tokens * projected_width() * (has_qk_norm() ? 4 : 2), 2);
  BlockWork work = frame_work(rows, q_width());
  work.forward += attending + rotating;
  work.recompute += attending + rotating;
  work.backward += attending * Work::kAttentionBackward + rotating * (has_qk_norm() ? 3 : 1);
  return work;
}

// The saved q and k are rotated already, unless a norm comes first. Its gradient needs them raw.
Qkv AttentionBlock::attention_inputs(const Weights& weights, const Context& context,
                                     const Tensor& saved) const {
  Qkv qkv = split_qkv(saved, q_width());
  if (!has_qk_norm()) return qkv;
  qkv.q = norm(qkv.q, weights[spec_.q_norm], frame().epsilon);
  qkv.k = norm(qkv.k, weights[spec_.k_norm], frame().epsilon);
  rotate(context, qkv, Rotation::kForward);
  return qkv;
}

void AttentionBlock::forward(const Weights& weights, const Context& context,
                             const Activations& activations, const Tensor& output) const {
  const Tensor& projected = activations.saved[0];
  const Attended attended{activations.saved[1], activations.saved[2]};
  project_in(weights, activations.input, projected);
  if (!has_qk_norm()) rotate(context, split_qkv(projected, q_width()), Rotation::kForward);
  context.attend(spec_.shape, attention_inputs(weights, context, projected), attended);
  if (has_sinks()) add_sinks(weights[spec_.sinks], attended);
  if (output.defined()) linear(attended.out, weights[frame().out], output, activations.input);
}

void AttentionBlock::backward(const Weights& weights, const Context& context,
                              const Activations& activations, const Tensor& d_hidden) const {
  const Tensor& projected = activations.saved[0];
  const Attended attended{activations.saved[1], activations.saved[2]};
  const Tensor d_projected = new_rows(d_hidden, projected_width());
  const Qkv d_qkv = split_qkv(d_projected, q_width());
  const Tensor d_attended = new_rows(d_hidden, q_width());
  const LinearBackward out(d_hidden, weights[frame().out]);
  out.to_weights(attended.out);
  out.to_input(d_attended);
  if (has_sinks()) sinks_backward(weights[spec_.sinks], attended, d_attended);
  context.attend_backward(spec_.shape, attention_inputs(weights, context, projected), attended,
                          d_attended, d_qkv);
  rotate(context, d_qkv, Rotation::kBackward);
  if (has_qk_norm()) {
    const Qkv raw = split_qkv(projected, q_width());
    norm_backward(raw.q, weights[spec_.q_norm], frame().epsilon, d_qkv.q, d_qkv.q);
    norm_backward(raw.k, weights[spec_.k_norm], frame().epsilon, d_qkv.k, d_qkv.k);
  }
  project_in_backward(weights, activations.input, d_projected, d_hidden);
}

}  // namespace headrace
