#include "models/embedding_block.h"

#include "ops/embedding.h"
#include "ops/quantised.h"

namespace headrace {

int64_t EmbeddingBlock::workspace_bytes(int64_t tokens, const Method& method) const {
  // The reference widens a whole tile to look up some of its rows.
  return tokens * (spec_.hidden * (4 + size_of(method.precision)) + 32) +
         (method.references ? widening_bytes(table()[0].rows, spec_.hidden, method) : 0);
}

BlockWork EmbeddingBlock::work(const Rows& rows) const {
  constexpr int kCalls = 4;
  const Work lookup = Work::sweep(rows.tokens * spec_.hidden * 4 / std::ssize(table()), kCalls);
  return {.forward = lookup, .backward = lookup * 2};
}

void EmbeddingBlock::forward(const Weights& weights, const Context& context,
                             const Activations& /*activations*/, const Tensor& output) const {
  for (const Tile& tile : table()) {
    if (weights.has(tile.id)) embed({weights[tile.id], tile.first_id}, context.ids(), output);
  }
  if (spec_.positions != kNoParameter && weights.has(table().back().id)) {
    output.add_(weights[spec_.positions].value.index_select(0, context.positions()));
  }
}

void EmbeddingBlock::backward(const Weights& weights, const Context& context,
                              const Activations& /*activations*/, const Tensor& d_hidden) const {
  for (const Tile& tile : table()) {
    if (!weights.has(tile.id)) continue;
    embed_backward({weights[tile.id], tile.first_id}, context.ids(), d_hidden, spec_.padding_id);
  }
  const std::optional<Lookup>& positions = context.learned_positions();
  if (positions && weights.has(table().back().id)) {
    embed_backward({weights[spec_.positions]}, *positions, d_hidden);
  }
}

}  // namespace headrace
