#pragma once

#include "models/blocks/residual_block.h"

namespace headrace {

// Attention to an encoder's rows. The frame projects q alone. In training their keys and values are
// temporaries, and in inference they are in the cache, where `encoder_keys` put them.
class CrossAttentionBlock final : public ResidualBlock {
 public:
  struct Spec {
    CacheShape heads;  // With as many key heads as heads.
    AffineIds keys;
    AffineIds values;
    BypassId features = 0;
  };

  CrossAttentionBlock(ResidualFrame frame, const Spec& spec);

  std::vector<Edge> edges() const override {
    return {{"q", width()}, {"attended", width()}, {"lse", spec_.heads.heads, true}};
  }
  std::vector<BypassUse> bypasses() const override { return {{spec_.features}}; }
  std::optional<CacheShape> encoder_cache_shape() const override { return spec_.heads; }
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  int64_t encoder_workspace_bytes(int64_t rows, const Method& method) const override;
  BlockWork work(const Rows& rows) const override;

  Tensor encoder_keys(const Weights& weights, const Tensor& features) const override;
  void forward(const Operands& in, const Tensor& output) const override;
  void backward(const Operands& in, const Tensor& d_hidden) const override;

 private:
  int64_t width() const { return projected_width(); }
  AttentionShape shape() const { return {.head_dim = spec_.heads.head_dim, .mask = Mask::kNone}; }
  Qkv attention_inputs(const Operands& in) const;

  Spec spec_;
};

}  // namespace headrace
