#include "models/blocks/embedding_block.h"

#include "ops/linear/embedding.h"
#include "ops/linear/quantised.h"

namespace headrace {
namespace {

Tiles joined_tiles(Tiles first, const Tiles& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

EmbeddingBlock::EmbeddingBlock(const Spec& spec)
    : Block("embedding", {{spec.positions}}, joined_tiles(spec.tokens.tiles, spec.aside.tiles)),
      spec_(spec) {}

std::vector<BypassUse> EmbeddingBlock::bypasses() const {
  if (spec_.aside.tiles.empty()) return {};
  return {{spec_.aside_bypass, true}};
}

int64_t EmbeddingBlock::workspace_bytes(int64_t tokens, const Method& method) const {
  int64_t most = 0;
  for (const Table* own : {&spec_.tokens, &spec_.aside}) {
    if (own->tiles.empty()) continue;
    // The reference widens a whole tile to look up some of its rows.
    most = std::max(
        most, tokens * (own->width * (4 + size_of(method.precision)) + 32) +
                  (method.references ? widening_bytes(own->tiles[0].rows, own->width, method) : 0));
  }
  return most;
}

BlockWork EmbeddingBlock::work(const Rows& rows) const {
  constexpr int kCalls = 4;
  const int64_t width = spec_.tokens.width + spec_.aside.width;
  const Work lookup = Work::sweep(rows.tokens * width * 4 / std::ssize(table()), kCalls);
  return {.forward = lookup, .backward = lookup * 2};
}

void EmbeddingBlock::forward(const Operands& in, const Tensor& output) const {
  for (const Table* own : {&spec_.tokens, &spec_.aside}) {
    for (const Tile& tile : own->tiles) {
      if (!in.weights.has(tile.id)) continue;
      embed({in.weights[tile.id], tile.first_id, own->scale}, in.context.ids(),
            own == &spec_.tokens ? output : in.bypassed[0]);
    }
  }
  if (spec_.positions != kNoParameter && in.weights.has(table().back().id)) {
    output.add_(in.weights[spec_.positions].value.index_select(0, in.context.positions()));
  }
}

void EmbeddingBlock::backward(const Operands& in, const Tensor& d_hidden) const {
  for (const Table* own : {&spec_.tokens, &spec_.aside}) {
    for (const Tile& tile : own->tiles) {
      if (!in.weights.has(tile.id)) continue;
      embed_backward({in.weights[tile.id], tile.first_id, own->scale}, in.context.ids(),
                     own == &spec_.tokens ? d_hidden : in.d_bypassed[0], spec_.padding_id);
    }
  }
  const std::optional<Lookup>& positions = in.context.learned_positions();
  if (positions && in.weights.has(table().back().id)) {
    embed_backward({in.weights[spec_.positions]}, *positions, d_hidden);
  }
}

}  // namespace headrace
