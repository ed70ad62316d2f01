#pragma once

#include "models/residual_block.h"

namespace headrace {

// The frame's projections yield q, k and v, in that order, whether as one or as three.
class AttentionBlock final : public ResidualBlock {
 public:
  struct Spec {
    int64_t heads = 0;
    AttentionShape shape;
    AffineIds q_norm;  // With k_norm, for models that normalise each head before the rope.
    AffineIds k_norm;
    ParameterId sinks = kNoParameter;
  };

  AttentionBlock(Frame frame, const Spec& spec);

  std::vector<SavedTensor> saved() const override;
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  int64_t forward_workspace_bytes(int64_t tokens, const Method& method) const override;
  std::optional<CacheShape> cache_shape() const override;
  BlockWork work(const Rows& rows) const override;
  void forward(const Weights& weights, const Context& context, const Activations& activations,
               const Tensor& output) const override;
  void backward(const Weights& weights, const Context& context, const Activations& activations,
                const Tensor& d_hidden) const override;

 private:
  int64_t q_width() const { return spec_.heads * spec_.shape.head_dim; }
  bool has_qk_norm() const { return spec_.q_norm.weight != kNoParameter; }
  bool has_sinks() const { return spec_.sinks != kNoParameter; }
  int64_t sinks_bytes(int64_t tokens) const;
  Qkv attention_inputs(const Weights& weights, const Context& context, const Tensor& saved) const;

  Spec spec_;
};

}  // namespace headrace
