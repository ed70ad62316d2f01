#pragma once

#include "models/core/stage.h"

namespace headrace {

class EmbeddingBlock final : public Block {
 public:
  struct Table {
    Tiles tiles;
    int64_t width = 0;
    float scale = 1;
  };

  struct Spec {
    Table tokens;
    ParameterId positions = kNoParameter;  // A learned table, in models without rope.
    // torch.nn.Embedding's padding_idx: looking this token up gives its row no gradient.
    std::optional<int64_t> padding_id;
    Table aside;  // If it has tiles, a token's row of it goes to this bypass.
    BypassId aside_bypass = 0;
  };

  explicit EmbeddingBlock(const Spec& spec);

  bool has_input() const override { return false; }
  std::vector<BypassUse> bypasses() const override;
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  // Of one tile's call.
  BlockWork work(const Rows& rows) const override;
  void forward(const Operands& in, const Tensor& output) const override;
  void backward(const Operands& in, const Tensor& d_hidden) const override;

 private:
  Spec spec_;
};

}  // namespace headrace
