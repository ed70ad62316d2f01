#pragma once

#include "models/blocks/shared_mlp.h"
#include "ops/nn/routing.h"

namespace headrace {

// One of the calls that an ExpertBlock is made of.
struct ExpertCall {
  enum class Kind : uint8_t { kRoute, kExperts, kMerge };

  Kind kind = Kind::kRoute;
  int32_t first = 0;  // The experts of kExperts.
  int32_t end = 0;
};

// What passes from one such call to the next, with a row for each token. The caller owns it.
struct Routed {
  Tensor normed;
  Tensor routes;    // fp32, as ops/nn/routing.h has them.
  Tensor sum;       // fp32. Forward, the output so far. Backward, the gradient of `normed`.
  Tensor d_gates;   // fp32, backward.
  Tensor d_output;  // If the merge is to leave the experts a gradient other than d_hidden.
  Tensor outcome;   // The finished sum, if the merge's backward pass needs it.
};

// A mixture of experts: output = input + the sum of gate * MLP(norm(input)) over the experts that a
// router chooses for each token. With a shared MLP, that adds the input, in the merge.
//
// No call needs more than a few experts, so the layer is never in memory whole. The terms are
// added in fp32 in the order of the experts, and rounded once, however they are cut into calls.
// As a Stage it names the parameters of its norm and its router.
class ExpertBlock final : public Block {
 public:
  struct Expert {
    std::vector<Projection> in;  // Their results lie side by side.
    AffineIds out;

    std::vector<ParameterId> parameters() const;
  };

  struct Spec {
    std::string name;
    int64_t hidden = 0;
    AffineIds norm;
    NormForm form;
    AffineIds router;
    RouterShape shape;
    std::vector<Expert> experts;  // All of one shape.
    Activation activation = Activation::kSwiGlu;
    Clamping clamping;
    AffineIds router_norm;  // If the router has its own.
    float logit_scale = 1;
    ParameterId gate_scales = kNoParameter;  // One for each expert.
    std::optional<SharedMlp> shared;
  };

  explicit ExpertBlock(Spec spec)
      : Block(spec.name, {spec.norm, spec.router, spec.router_norm, {spec.gate_scales}}),
        spec_(std::move(spec)) {}

  const RouterShape& shape() const { return spec_.shape; }
  const std::vector<Expert>& experts() const { return spec_.experts; }
  const std::optional<SharedMlp>& shared() const { return spec_.shared; }
  bool needs_outcome() const { return spec_.shared && spec_.shared->needs_sum(); }
  // The router, groups of experts of about a dense MLP's size, and the merge.
  std::vector<ExpertCall> calls() const;
  std::vector<ParameterId> parameters_of(const ExpertCall& call) const;

  // It holds a row for each token's visit to an expert, in sorted order. A call fills or reads its
  // own experts' rows. Without it, the backward pass computes them again.
  std::vector<SavedTensor> saved() const override;
  bool is_row_wise() const override { return true; }
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  // Of route() and compute(), for up to `tokens` items at once.
  int64_t forward_workspace_bytes(int64_t tokens, const Method& method) const override;
  BlockWork work(const Rows& rows) const override;
  // Where the router spreads the tokens evenly.
  BlockWork work_of(const ExpertCall& call, const Rows& rows) const;

  // Training makes the calls in order, and backward in reverse. Those of experts wait for the
  // device, as the routes decide what they launch.
  void forward_call(const ExpertCall& call, const Weights& weights, const Activations& activations,
                    const Routed& routed, const Tensor& output) const;
  void backward_call(const ExpertCall& call, const Weights& weights, const Activations& activations,
                     const Routed& routed, const Tensor& d_hidden) const;

  // Inference routes, and then takes only the experts that were chosen.
  void route(const Weights& weights, const Tensor& input, const Routed& routed) const;
  // Fills fp32 `out` with what one expert makes of these rows of `normed`, before their gates.
  void compute(const Weights& weights, int32_t expert, const Tensor& normed, const Tensor& tokens,
               const Tensor& out) const;
  // `output` may be the input.
  void merge(const Weights& weights, const Tensor& input, const Routed& routed,
             const Tensor& output) const;

  // There is no call that has all of its weights.
  void forward(const Weights& weights, const Context& context, const Activations& activations,
               const Tensor& output) const override;
  void backward(const Weights& weights, const Context& context, const Activations& activations,
                const Tensor& d_hidden) const override;

 private:
  struct Run;

  int64_t projected_width() const;
  int64_t inner_width() const { return projected_width() / inputs_per_output(spec_.activation); }
  TypedWeights in_weights(const Weights& weights, size_t index) const;
  TypedWeights out_weights(const Weights& weights) const;
  Tensor router_input(const Weights& weights, const Tensor& input, const Routed& routed) const;
  void route_backward(const Weights& weights, const Tensor& input, const Routed& routed,
                      const Tensor& d_hidden) const;
  Tensor logits_of(const Weights& weights, const Tensor& normed) const;
  std::vector<Run> runs_in(const ExpertCall& call, const Activations& activations,
                           const Routed& routed) const;
  Tensor project(const Weights& weights, const Tensor& normed, const Run& run) const;
  void forward_run(const Weights& weights, const Tensor& normed, const Run& run,
                   const Tensor& out) const;
  void backward_run(const Weights& weights, const Routed& routed, const Run& run,
                    const Tensor& d_hidden) const;

  Spec spec_;
};

// Null for any other stage.
inline const ExpertBlock* as_experts(const Stage& stage) {
  return dynamic_cast<const ExpertBlock*>(&stage);
}

}  // namespace headrace
