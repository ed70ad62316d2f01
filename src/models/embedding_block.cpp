#include "models/embedding_block.h"

#include "ops/embedding.h"

namespace headrace {

int64_t EmbeddingBlock::workspace_bytes(int64_t tokens, DType /*precision*/) const {
  return tokens * spec_.hidden * 4;
}

void EmbeddingBlock::forward(const Weights& weights, const Context& context,
                             const Activations& /*activations*/, const Tensor& output) const {
  if (!output.defined()) return;
  output.copy_(embed(weights[spec_.tokens], context.ids()));
  if (spec_.positions != kNoParameter) {
    output.add_(embed(weights[spec_.positions], context.positions()));
  }
}

void EmbeddingBlock::backward(const Weights& weights, const Context& context,
                              const Activations& /*activations*/, const Tensor& d_hidden) const {
  embed_backward(weights[spec_.tokens], context.ids(), d_hidden, spec_.padding_id);
  embed_backward(weights[spec_.positions], context.positions(), d_hidden);
}

}  // namespace headrace
