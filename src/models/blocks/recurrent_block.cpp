#include "models/blocks/recurrent_block.h"

#include <ATen/ops/softplus.h>

#include <cmath>

#include "ops/nn/activation.h"

namespace headrace {
namespace {

// A vector over its length is its RMSNorm over the root of its size. Queries are divided by that
// root once more.
NormForm to_unit_length(int64_t size, bool is_query) {
  constexpr float kEpsilon = 1e-6F;
  const auto values = static_cast<float>(size);
  return {kEpsilon / values, 1 / (is_query ? values : std::sqrt(values))};
}

void add_gradient(const Weight& weight, const Tensor& terms) {
  if (weight.gradient != nullptr) weight.gradient->for_adding().add_(terms);
}

}  // namespace

// Columns of the projections' result.
struct RecurrentBlock::Parts {
  Tensor unmixed, gates, strengths, steps;
};

// On the way from those to the inputs of the delta rule, in fp32.
struct RecurrentBlock::Prepared {
  Tensor taps;
  Tensor convolved;
  Tensor mixed;
  Tensor steps;  // These two are doubles.
  Tensor log_kept;
  DeltaInputs in;
};

RecurrentBlock::RecurrentBlock(ResidualFrame frame, const Spec& spec)
    : ResidualBlock(std::move(frame)), spec_(spec) {
  for (const ParameterId id : {spec.taps, spec.step_bias, spec.log_rate}) add_parameters({id});
  add_parameters(spec.result_norm);
}

// Sizes and costs.

std::vector<Edge> RecurrentBlock::edges() const {
  return frame().with_branch(
      {{"projected", projected_width()}, {"recalled", spec_.shape.value_width()}});
}

int64_t RecurrentBlock::forward_workspace_bytes(int64_t tokens, const Method& method) const {
  const RecurrentShape& shape = spec_.shape;
  const int64_t width = 3 * shape.mixed_width() + shape.value_width() + 16 * shape.heads;
  return tokens * width * 4 + scan_workspace_bytes(shape, tokens, method) +
         frame().workspace_bytes(tokens, method, shape.value_width());
}

int64_t RecurrentBlock::workspace_bytes(int64_t tokens, const Method& method) const {
  const RecurrentShape& shape = spec_.shape;
  return forward_workspace_bytes(tokens, method) + delta_workspace_bytes(shape, tokens, method) +
         tokens * (shape.mixed_width() * 4 + shape.heads * kNormFacts * 4 +
                   (projected_width() + 3 * shape.value_width()) * size_of(method.precision));
}

BlockWork RecurrentBlock::work(const Rows& rows) const {
  // A scan takes four operations for each value of the state, at about half the rate of attention.
  const RecurrentShape& shape = spec_.shape;
  const Work scan{.attention_flops = 16 * static_cast<double>(rows.tokens * shape.delta_values())};
  const Work preparing = Work::sweep(rows.tokens * shape.mixed_width() * 16, 16);
  BlockWork work = frame().work(rows, shape.value_width());
  work.forward += scan + preparing;
  work.recompute += scan + preparing;
  work.backward += scan * 4 + preparing * 4;
  return work;
}

// The arithmetic.

RecurrentBlock::Parts RecurrentBlock::split(const Tensor& projected) const {
  const RecurrentShape& shape = spec_.shape;
  const std::vector<Tensor> parts = projected.split_with_sizes(
      {shape.mixed_width(), shape.value_width(), shape.heads, shape.heads}, 1);
  return {parts[0], parts[1], parts[2], parts[3]};
}

DeltaInputs RecurrentBlock::split_mixed(const Tensor& mixed) const {
  const RecurrentShape& shape = spec_.shape;
  const std::vector<Tensor> parts =
      mixed.split_with_sizes({shape.key_width(), shape.key_width(), shape.value_width()}, 1);
  return {parts[0], parts[1], parts[2]};
}

RecurrentBlock::Prepared RecurrentBlock::prepare(const Weights& weights, const Context& context,
                                                 const Parts& parts) const {
  const RecurrentShape& shape = spec_.shape;
  const Tensor stored = weights[spec_.taps].value.squeeze(1).t();
  Prepared own{.taps = stored.new_zeros({kTaps, shape.mixed_width()}, at::kFloat),
               .convolved = new_rows(parts.unmixed, shape.mixed_width(), DType::kF32)};
  own.taps.slice(0, kTaps - stored.size(0)).copy_(stored);
  StateSlots history = context.state_slots();
  history.first += shape.delta_values();
  convolve(context.scans(), history, parts.unmixed.to(at::kFloat), own.taps, own.convolved);
  own.mixed = apply_curve({Curve::kSilu}, {own.convolved});
  own.in = split_mixed(own.mixed);
  const Affine plain = no_scale(own.mixed, shape.key_dim);
  own.in.q = norm(own.in.q, plain, to_unit_length(shape.key_dim, true));
  own.in.k = norm(own.in.k, plain, to_unit_length(shape.key_dim, false));
  // ATen rounds the last values of a tensor in another way, which doubles keep out of sight.
  own.steps = parts.steps.to(at::kDouble).add_(weights[spec_.step_bias].value);
  own.log_kept =
      at::softplus(own.steps).mul_(weights[spec_.log_rate].value.to(at::kDouble).exp_().neg_());
  own.in.kept = own.log_kept.exp().to(at::kFloat);
  own.in.written = apply_curve({Curve::kSigmoid}, {parts.strengths.to(at::kFloat)});
  return own;
}

void RecurrentBlock::forward(const Operands& in, const Tensor& output) const {
  const Tensor& recalled = in.edges[1];
  const Parts parts = split(in.edges[0]);
  frame().project_in(in);
  {
    const Tensor exact = new_rows(recalled, recalled.size(1), DType::kF32);
    delta_rule(spec_.shape, in.context.scans(), in.context.state_slots(),
               prepare(in.weights, in.context, parts).in, exact);
    recalled.copy_(exact);
  }
  if (!frame().needs_out(output)) return;
  const Tensor normed = norm(recalled, in.weights[spec_.result_norm], {frame().form.epsilon});
  frame().project_out(in, apply_curve({Curve::kSilu}, {parts.gates, normed}), output);
}

void RecurrentBlock::scans_backward(const Weights& weights, const Context& context,
                                    const Parts& parts, const Tensor& d_recalled,
                                    const Parts& d_parts) const {
  const RecurrentShape& shape = spec_.shape;
  const Prepared own = prepare(weights, context, parts);
  const Tensor d_mixed = new_rows(own.mixed, shape.mixed_width());
  DeltaInputs d_in = split_mixed(d_mixed);
  d_in.kept = new_rows(d_mixed, shape.heads);
  d_in.written = new_rows(d_mixed, shape.heads);
  delta_rule_backward(shape, context.scans(), own.in, d_recalled.to(at::kFloat), d_in);

  d_parts.strengths.copy_(own.in.written.neg().add_(1).mul_(d_in.written));
  const Tensor d_steps = own.steps.sigmoid().mul_(d_in.kept).mul_(
      weights[spec_.log_rate].value.to(at::kDouble).exp_().neg_());
  d_parts.steps.copy_(d_steps);
  add_gradient(weights[spec_.step_bias], d_steps.sum(0));
  add_gradient(weights[spec_.log_rate], own.log_kept.mul(d_in.kept).sum(0));

  const DeltaInputs raw = split_mixed(own.mixed);
  const Affine plain = no_scale(own.mixed, shape.key_dim);
  norm_backward(raw.q, plain, to_unit_length(shape.key_dim, true), d_in.q, d_in.q);
  norm_backward(raw.k, plain, to_unit_length(shape.key_dim, false), d_in.k, d_in.k);
  const Tensor& d_convolved = own.mixed;
  curve_backward({Curve::kSilu}, {own.convolved}, d_mixed, {d_convolved});
  const Tensor& d_unmixed = d_mixed;
  const Tensor d_taps = convolve_backward(context.scans(), own.convolved.copy_(parts.unmixed),
                                          own.taps, d_convolved, d_unmixed);
  d_parts.unmixed.copy_(d_unmixed);
  const Weight taps = weights[spec_.taps];
  add_gradient(taps, d_taps.slice(0, kTaps - taps.value.size(2)).t().unsqueeze(1));
}

void RecurrentBlock::backward(const Operands& in, const Tensor& d_hidden) const {
  const Tensor& recalled = in.edges[1];
  const Parts parts = split(in.edges[0]);
  const Tensor d_projected = new_rows(d_hidden, projected_width());
  const Parts d_parts = split(d_projected);
  const Tensor d_recalled = new_rows(d_hidden, recalled.size(1));
  {
    const NormForm form{frame().form.epsilon};
    const LinearBackward out = frame().project_out_backward(in, d_hidden);
    // First the gradient of the gated result, and then that result itself.
    const Tensor gated = new_rows(d_hidden, recalled.size(1));
    out.to_input(gated);
    curve_backward({Curve::kSilu},
                   {parts.gates, norm(recalled, in.weights[spec_.result_norm], form)}, gated,
                   {d_parts.gates, d_recalled});
    out.to_weights(gated);
    norm_backward(recalled, in.weights[spec_.result_norm], form, d_recalled, d_recalled);
  }
  scans_backward(in.weights, in.context, parts, d_recalled, d_parts);
  frame().project_in_backward(in.weights, in.input, d_projected, d_hidden);
}

}  // namespace headrace
