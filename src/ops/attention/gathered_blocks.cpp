#include "ops/attention/gathered_blocks.h"

namespace headrace {

GatheredBlocks::GatheredBlocks(const Tensor& blocks, const Tensor& table, const CacheShape& shape)
    : shape_(shape),
      copy_(blocks.narrow(1, 0, shape.block_size(blocks.scalar_type())).index_select(0, table)) {}

// A view of [blocks, tokens in two parts, kv_heads, padded dimensions in two parts].
Tensor GatheredBlocks::vectors_of(Kind kind) const {
  const int64_t per_word = 4 / copy_.element_size();
  const int64_t size = kBlockTokens * padded_;
  const Tensor own = copy_.unflatten(1, {shape_.kv_heads, -1}).narrow(2, kind * size, size);
  const int64_t depth = kind == kKeys ? padded_ : kBlockTokens;
  const Tensor panels = own.unflatten(2, {-1, depth / per_word, kPanelColumns, per_word});
  return kind == kKeys ? panels.permute({0, 2, 4, 1, 3, 5}) : panels.permute({0, 3, 5, 1, 2, 4});
}

// A view of [blocks, tokens, kv_heads].
Tensor GatheredBlocks::scales_of(Kind kind) const {
  return copy_.view(at::kBFloat16)
      .unflatten(1, {shape_.kv_heads, -1})
      .narrow(2, ByteHead{padded_}.key_scale(kind * kBlockTokens) / 2, kBlockTokens)
      .transpose(1, 2);
}

// Of either view, a copy of [tokens, kv_heads, the rest].
Tensor GatheredBlocks::by_token(const Tensor& view) const {
  return view.clone(at::MemoryFormat::Contiguous)
      .view({copy_.size(0) * kBlockTokens, shape_.kv_heads, -1});
}

Tensor GatheredBlocks::read(Kind kind, int64_t tokens, at::ScalarType type) const {
  Tensor vectors = by_token(vectors_of(kind)).narrow(0, 0, tokens).narrow(2, 0, shape_.head_dim);
  if (is_int8()) {
    vectors = vectors.to(type).sub_(128).mul_(by_token(scales_of(kind)).narrow(0, 0, tokens));
  }
  return vectors.contiguous().flatten(1);
}

std::pair<Tensor, Tensor> GatheredBlocks::read(int64_t tokens, at::ScalarType type) const {
  return {read(kKeys, tokens, type), read(kValues, tokens, type)};
}

void GatheredBlocks::write(Kind kind, int64_t first, const Tensor& rows) const {
  const auto put = [&](const Tensor& view, const Tensor& values, int padding) {
    const Tensor all = by_token(view);
    all.narrow(0, first, rows.size(0)).fill_(padding).narrow(2, 0, values.size(2)).copy_(values);
    view.copy_(all.view(view.sizes()));
  };
  const Tensor vectors = rows.unflatten(1, {shape_.kv_heads, -1});
  if (!is_int8()) {
    put(vectors_of(kind), vectors, 0);
    return;
  }
  // By tensors, as a card divides by a number through its reciprocal.
  const Tensor exact = vectors.to(at::kFloat);
  const Tensor scales = exact.abs().amax(2, true).div_(exact.new_full({1}, 127)).to(at::kBFloat16);
  put(scales_of(kind), scales, 0);
  put(vectors_of(kind), exact.div(scales).nan_to_num_(0).clamp_(-127, 127).round_().add_(128), 128);
}

const Tensor& GatheredBlocks::write(int64_t first, const Tensor& k, const Tensor& v) const {
  write(kKeys, first, k);
  write(kValues, first, v);
  return copy_;
}

}  // namespace headrace
