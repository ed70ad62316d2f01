#pragma once

#include <vector>

#include "models/core/stage.h"
#include "ops/row_copy.h"

namespace headrace {

// Puts the encoders' features in place of their placeholders' embeddings.
class SpliceBlock final : public Block {
 public:
  SpliceBlock(std::span<const Encoder> encoders, int64_t hidden)
      : Block("splice", {}), hidden_(hidden) {
    for (const Encoder& encoder : encoders) {
      modalities_.push_back(encoder.modality);
      features_.push_back({encoder.features});
    }
  }

  std::vector<BypassUse> bypasses() const override { return features_; }
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override {
    return method.references ? tokens * hidden_ * size_of(method.precision) : 0;
  }
  BlockWork work(const Rows& rows) const override {
    const Work sweep = Work::sweep(2 * rows.tokens * hidden_);
    return {.forward = sweep, .backward = sweep};
  }

  void forward(const Operands& in, const Tensor& output) const override {
    if (!output.is_same(in.input)) output.copy_(in.input);
    for (size_t i = 0; i < modalities_.size(); ++i) {
      const auto& [tokens, features] = in.context.splice(modalities_[i]);
      if (tokens.defined()) copy_rows(in.bypassed[i], features, output, tokens);
    }
  }
  // In training, no row of features is used twice.
  void backward(const Operands& in, const Tensor& d_hidden) const override {
    for (size_t i = 0; i < modalities_.size(); ++i) {
      const auto& [tokens, features] = in.context.splice(modalities_[i]);
      if (!tokens.defined()) continue;
      if (in.d_bypassed[i].defined()) copy_rows(d_hidden, tokens, in.d_bypassed[i], features);
      d_hidden.index_fill_(0, tokens, 0);
    }
  }

 private:
  int64_t hidden_;
  std::vector<Modality> modalities_;
  std::vector<BypassUse> features_;
};

}  // namespace headrace
