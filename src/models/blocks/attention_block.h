#pragma once

#include "models/blocks/residual_block.h"

namespace headrace {

// The frame's projections yield q, k and v, in that order, whether as one or as three.
class AttentionBlock final : public ResidualBlock {
 public:
  struct Spec {
    CacheShape heads;
    AttentionShape shape;
    size_t rope = 0;  // Among the model's, if it has any.
    ParameterId sinks = kNoParameter;
    // For models that normalise each head before the rope. Only those may have what follows.
    AffineIds q_norm;
    AffineIds k_norm;
    bool normalises_values = false;  // With no weight.
    bool values_are_keys = false;    // Before their norms. No v is projected.
    bool is_gated = false;           // Each head of q is followed by the gates of its result.
    // The finished keys and values, side by side. A block that reads them projects q alone.
    std::optional<BypassUse> shared;

    bool borrows() const { return shared && !shared->writes; }
  };

  AttentionBlock(ResidualFrame frame, const Spec& spec);

  std::vector<Edge> edges() const override;
  std::vector<BypassUse> bypasses() const override;
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  int64_t forward_workspace_bytes(int64_t tokens, const Method& method) const override;
  std::optional<CacheShape> cache_shape() const override {
    return spec_.shape.mask != Mask::kNone ? std::optional(spec_.heads) : std::nullopt;
  }
  int64_t window() const override { return spec_.shape.window; }
  bool borrows_cache() const override { return borrows(); }
  // The projection of the values, if it is apart from the others.
  std::vector<ParameterId> delicate(bool /*is_early_or_last*/) const override {
    return frame().in.size() == 3 ? std::vector{frame().in[2].ids.weight}
                                  : std::vector<ParameterId>();
  }
  BlockWork work(const Rows& rows) const override;
  void forward(const Operands& in, const Tensor& output) const override;
  void backward(const Operands& in, const Tensor& d_hidden) const override;

 private:
  int64_t q_width() const { return spec_.heads.heads * spec_.shape.head_dim; }
  int64_t kv_width() const { return spec_.heads.kv_heads * spec_.shape.head_dim; }
  bool has_qk_norm() const { return spec_.q_norm.weight != kNoParameter; }
  bool has_sinks() const { return spec_.sinks != kNoParameter; }
  bool borrows() const { return spec_.borrows(); }
  int64_t sinks_bytes(int64_t tokens) const;
  int64_t prepared_width() const;

  Qkv split(const Tensor& projected) const;
  Tensor half_of_heads(const Tensor& projected, int64_t half) const;
  Tensor gates_of(const Tensor& projected) const;
  void rotate(const Context& context, const Qkv& qkv, bool backward) const;
  Qkv attention_inputs(const Operands& in) const;
  void inputs_backward(const Operands& in, const Qkv& d_qkv) const;

  Spec spec_;
};

}  // namespace headrace
