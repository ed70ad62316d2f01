#pragma once

#include "models/blocks/residual_block.h"

// Per-layer embeddings: each layer gets a narrow vector of its own for a token.
namespace headrace {

// Makes those vectors from a token's embedding and from its row of a second table. The hidden
// vectors pass unchanged.
class LayerInputsBlock final : public Block {
 public:
  struct Spec {
    int64_t hidden = 0;
    int64_t width = 0;  // Of one layer's.
    AffineIds projection;
    AffineIds norm;
    NormForm form;
    BypassId looked_up = 0;
    std::vector<BypassId> layers;
  };

  explicit LayerInputsBlock(Spec spec)
      : Block("layer inputs", {spec.projection, spec.norm}), spec_(std::move(spec)) {}

  std::vector<Edge> edges() const override { return {{"projected", all_width()}}; }
  std::vector<BypassUse> bypasses() const override;
  bool is_row_wise() const override { return true; }
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  BlockWork work(const Rows& rows) const override;
  void forward(const Operands& in, const Tensor& output) const override;
  void backward(const Operands& in, const Tensor& d_hidden) const override;

 private:
  int64_t all_width() const { return spec_.width * std::ssize(spec_.layers); }
  NormForm scaled_form() const;

  Spec spec_;
};

// Adds one of them to the hidden vectors, through gates: mix(x) = gelu(x) * the layer's vector.
class LayerInputGate final : public ResidualBlock {
 public:
  LayerInputGate(ResidualFrame frame, BypassId input)
      : ResidualBlock(std::move(frame)), input_(input) {}

  std::vector<Edge> edges() const override {
    return frame().with_branch({{"gates", projected_width()}});
  }
  std::vector<BypassUse> bypasses() const override { return {{input_}}; }
  bool is_row_wise() const override { return true; }
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  BlockWork work(const Rows& rows) const override { return frame().work(rows, projected_width()); }
  void forward(const Operands& in, const Tensor& output) const override;
  void backward(const Operands& in, const Tensor& d_hidden) const override;

 private:
  BypassId input_;
};

}  // namespace headrace
