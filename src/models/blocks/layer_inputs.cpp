#include "models/blocks/layer_inputs.h"

#include <numbers>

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

void LayerInputsBlock::forward(const Operands& in, const Tensor& output) const {
  linear(in.input, in.weights[spec_.projection], in.edges[0]);
  if (output.defined() && !output.is_same(in.input)) output.copy_(in.input);
  if (!in.bypassed[1].defined()) return;
  const Tensor all = norm(in.edges[0], in.weights[spec_.norm], scaled_form());
  all.add_(in.bypassed[0]).mul_(kMeanOfTwo);
  for (int64_t layer = 0; layer < std::ssize(spec_.layers); ++layer) {
    in.bypassed[1 + layer].copy_(all.narrow(1, layer * spec_.width, spec_.width));
  }
}

void LayerInputsBlock::backward(const Operands& in, const Tensor& d_hidden) const {
  const Tensor d_all = new_rows(d_hidden, all_width());
  for (int64_t layer = 0; layer < std::ssize(spec_.layers); ++layer) {
    d_all.narrow(1, layer * spec_.width, spec_.width).copy_(in.d_bypassed[1 + layer]);
  }
  d_all.mul_(kMeanOfTwo);
  if (in.d_bypassed[0].defined()) in.d_bypassed[0].add_(d_all);
  norm_backward(in.edges[0], in.weights[spec_.norm], scaled_form(), d_all, d_all);
  const LinearBackward projection(d_all, in.weights[spec_.projection]);
  projection.to_weights(in.input);
  projection.to_input(d_hidden, d_hidden);
}

int64_t LayerInputGate::workspace_bytes(int64_t tokens, const Method& method) const {
  return tokens * 3 * projected_width() * size_of(method.precision) +
         frame().workspace_bytes(tokens, method, projected_width());
}

void LayerInputGate::forward(const Operands& in, const Tensor& output) const {
  const Tensor& gates = in.edges[0];
  frame().project_in(in);
  if (!frame().needs_out(output)) return;
  frame().project_out(in, apply_curve({Curve::kGelu}, {gates, in.bypassed[0]}), output);
}

void LayerInputGate::backward(const Operands& in, const Tensor& d_hidden) const {
  const LinearBackward out = frame().project_out_backward(in, d_hidden);
  const auto narrow = [&] { return new_rows(d_hidden, projected_width()); };
  // First the gradient of the gated vector, and then that vector itself.
  const Tensor gated = narrow();
  const Gated d_in{narrow(), narrow()};
  out.to_input(gated);
  curve_backward({Curve::kGelu}, {in.edges[0], in.bypassed[0]}, gated, d_in);
  out.to_weights(gated);
  in.d_bypassed[0].add_(d_in.factor);
  frame().project_in_backward(in.weights, in.input, d_in.x, d_hidden);
}

}  // namespace headrace
