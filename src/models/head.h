#pragma once

#include "models/stage.h"

namespace headrace {

// The rows of a micro-batch that predict a label, and those labels.
struct Targets {
  Tensor rows;
  Tensor ids;
};

// The last stage: a norm, and the projection onto the vocabulary.
class Head final : public Stage {
 public:
  struct Spec {
    int64_t hidden = 0;
    int64_t vocabulary = 0;
    AffineIds norm;
    float epsilon = 0;
    ParameterId projection = kNoParameter;
  };

  explicit Head(const Spec& spec) : Stage("head", {spec.norm, {spec.projection}}), spec_(spec) {}

  // Here `tokens` is the rows of a chunk.
  int64_t workspace_bytes(int64_t tokens, DType precision) const override;

  // Into fp32 [tokens, vocabulary].
  void logits(const Weights& weights, const Tensor& input, const Tensor& out) const;

  // Returns the sum of the targets' losses. Only their rows are computed, `chunk_rows` at a time,
  // so the logits never exist whole. With `d_hidden`, each chunk also runs backward at once, for
  // `scale` times that sum.
  Tensor loss(const Weights& weights, const Tensor& input, const Targets& targets,
              int64_t chunk_rows, const Tensor& d_hidden, float scale) const;

 private:
  Spec spec_;
};

}  // namespace headrace
