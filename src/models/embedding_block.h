#pragma once

#include "models/stage.h"

namespace headrace {

class EmbeddingBlock final : public Block {
 public:
  struct Spec {
    int64_t hidden = 0;
    Tiles tokens;
    ParameterId positions = kNoParameter;  // A learned table, in models without rope.
    // torch.nn.Embedding's padding_idx: looking this token up gives its row no gradient.
    std::optional<int64_t> padding_id;
  };

  explicit EmbeddingBlock(const Spec& spec)
      : Block("embedding", {{spec.positions}}, spec.tokens), spec_(spec) {}

  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  // Of one tile's call.
  BlockWork work(const Rows& rows) const override;
  void forward(const Weights& weights, const Context& context, const Activations& activations,
               const Tensor& output) const override;
  void backward(const Weights& weights, const Context& context, const Activations& activations,
                const Tensor& d_hidden) const override;

 private:
  Spec spec_;
};

}  // namespace headrace
