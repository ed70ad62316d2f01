#pragma once

#include "models/blocks/shared_mlp.h"

namespace headrace {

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

  std::optional<RouterShape> router() const override { return spec_.shape; }
  std::vector<ParameterId> expert_parameters(int32_t expert) const override {
    return spec_.experts[expert].parameters();
  }

  // The router, groups of experts of about a dense MLP's size, and the merge.
  std::vector<Call> calls(const Split& split) const override;
  std::vector<Edge> edges() const override;
  bool is_row_wise() const override { return true; }
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  // For up to `tokens` items at once.
  int64_t forward_workspace_bytes(int64_t tokens, const Method& method) const override;
  BlockWork work(const Rows& rows) const override;
  // Where the router spreads the tokens evenly.
  BlockWork work_of(const Call& call, const Rows& rows) const override;

  // In training, a call of experts waits for the device, as the routes decide what it launches. The
  // merge's output may be its input.
  void forward(const Operands& in, const Tensor& output) const override;
  void backward(const Operands& in, const Tensor& d_hidden) const override;

 private:
  using Routed = std::vector<Tensor>;  // A call's edges.
  struct Run;

  const RouterShape& shape() const { return spec_.shape; }
  const std::vector<Expert>& experts() const { return spec_.experts; }
  Call merge_call(bool hands_on_gradient) const;
  void route(const Weights& weights, const Tensor& input, const Routed& routed) const;

  int64_t projected_width() const;
  int64_t inner_width() const { return projected_width() / inputs_per_output(spec_.activation); }
  TypedWeights in_weights(const Weights& weights, size_t index) const;
  TypedWeights out_weights(const Weights& weights) const;
  Tensor router_input(const Weights& weights, const Tensor& input, const Routed& routed) const;
  void route_backward(const Weights& weights, const Tensor& input, const Routed& routed,
                      const Tensor& d_hidden) const;
  Tensor logits_of(const Weights& weights, const Tensor& normed) const;
  std::vector<Run> runs_in(const Call& call, const Routed& routed) const;
  Tensor project(const Weights& weights, const Tensor& normed, const Run& run) const;
  void forward_run(const Weights& weights, const Tensor& normed, const Run& run,
                   const Tensor& out) const;
  void forward_routed(const Operands& in, const Tensor& output) const;
  void backward_run(const Weights& weights, const Routed& routed, const Run& run,
                    const Tensor& d_hidden) const;

  Spec spec_;
};

}  // namespace headrace
