#include "models/blocks/layer_inputs.h"

#include <numbers>

#include "ops/linear/linear.h"
#include "ops/nn/activation.h"

namespace headrace {
namespace {

constexpr double kMeanOfTwo = std::numbers::sqrt2 / 2;

}  // namespace

std::vector<BypassUse> LayerInputsBlock::bypasses() const {
  std::vector<BypassUse> uses{{spec_.looked_up}};
  for (const BypassId id : spec_.layers) uses.push_back({id, true});
  return uses;
}

// The projection is divided by the root of the hidden size, which only the norm's epsilon notices.
NormForm LayerInputsBlock::scaled_form() const {
  return {spec_.form.epsilon * static_cast<float>(spec_.hidden), spec_.form.offset};
}

int64_t LayerInputsBlock::workspace_bytes(int64_t tokens, const Method& method) const {
  return tokens * (2 * all_width() * size_of(method.precision) +
                   std::ssize(spec_.layers) * kNormFacts * 4) +
         norm_workspace_bytes(tokens, spec_.width) +
         std::max(linear_workspace_bytes(tokens, all_width(), spec_.hidden, method),
                  method.reference_bytes(tokens * all_width()));
}

BlockWork LayerInputsBlock::work(const Rows& rows) const {
  const Work product = Work::product(rows.tokens, all_width(), spec_.hidden);
  const Work dealing =
      Work::sweep(rows.tokens * all_width() * 8, static_cast<int>(spec_.layers.size()));
  return {product + dealing, product, product * (rows.adapter_rank == 0 ? 2 : 1) + dealing};
}

void LayerInputsBlock::forward(const Call& /*call*/, const Weights& weights,
                               const Context& /*context*/, const Activations& activations,
                               const Tensor& output) const {
  linear(activations.input, weights[spec_.projection], activations.edges[0]);
  if (output.defined() && !output.is_same(activations.input)) output.copy_(activations.input);
  if (!activations.bypassed[1].defined()) return;
  const Tensor all = norm(activations.edges[0], weights[spec_.norm], scaled_form());
  all.add_(activations.bypassed[0]).mul_(kMeanOfTwo);
  for (int64_t layer = 0; layer < std::ssize(spec_.layers); ++layer) {
    activations.bypassed[1 + layer].copy_(all.narrow(1, layer * spec_.width, spec_.width));
  }
}

void LayerInputsBlock::backward(const Call& /*call*/, const Weights& weights,
                                const Context& /*context*/, const Activations& activations,
                                const Tensor& d_hidden) const {
  const Tensor d_all = new_rows(d_hidden, all_width());
  for (int64_t layer = 0; layer < std::ssize(spec_.layers); ++layer) {
    d_all.narrow(1, layer * spec_.width, spec_.width).copy_(activations.d_bypassed[1 + layer]);
  }
  d_all.mul_(kMeanOfTwo);
  if (activations.d_bypassed[0].defined()) activations.d_bypassed[0].add_(d_all);
  norm_backward(activations.edges[0], weights[spec_.norm], scaled_form(), d_all, d_all);
  const LinearBackward projection(d_all, weights[spec_.projection]);
  projection.to_weights(activations.input);
  projection.to_input(d_hidden, d_hidden);
}

int64_t LayerInputGate::workspace_bytes(int64_t tokens, const Method& method) const {
  return tokens * 3 * projected_width() * size_of(method.precision) +
         frame().workspace_bytes(tokens, method, projected_width());
}

void LayerInputGate::forward(const Call& /*call*/, const Weights& weights,
                             const Context& /*context*/, const Activations& activations,
                             const Tensor& output) const {
  const Tensor& gates = activations.edges[0];
  frame().project_in(weights, activations.input, gates);
  if (!frame().needs_out(output)) return;
  frame().project_out(weights, apply_curve({Curve::kGelu}, {gates, activations.bypassed[0]}),
                      activations, output);
}

void LayerInputGate::backward(const Call& /*call*/, const Weights& weights,
                              const Context& /*context*/, const Activations& activations,
                              const Tensor& d_hidden) const {
  const LinearBackward out(frame().join_backward(weights, activations.edges.back(), d_hidden),
                           weights[frame().out]);
  const auto narrow = [&] { return new_rows(d_hidden, projected_width()); };
  // First the gradient of the gated vector, and then that vector itself.
  const Tensor gated = narrow();
  const Gated d_in{narrow(), narrow()};
  out.to_input(gated);
  curve_backward({Curve::kGelu}, {activations.edges[0], activations.bypassed[0]}, gated, d_in);
  out.to_weights(gated);
  activations.d_bypassed[0].add_(d_in.factor);
  frame().project_in_backward(weights, activations.input, d_in.x, d_hidden);
}

}  // namespace headrace
