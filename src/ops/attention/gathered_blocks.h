#pragma once

#include "ops/attention/paged_attention.h"

namespace headrace {

// A copy of some blocks, in which plain ATen reads and writes keys and values by token. Those are
// [tokens, kv_heads * head_dim].
class GatheredBlocks {
 public:
  GatheredBlocks(const Tensor& blocks, const Tensor& table, const CacheShape& shape);

  std::pair<Tensor, Tensor> read(int64_t tokens, at::ScalarType type) const;
  // Returns the blocks with these rows in them, from the token `first` on.
  const Tensor& write(int64_t first, const Tensor& k, const Tensor& v) const;

 private:
  enum Kind : uint8_t { kKeys, kValues };

  bool is_int8() const { return copy_.scalar_type() == at::kByte; }
  Tensor vectors_of(Kind kind) const;
  Tensor scales_of(Kind kind) const;
  Tensor by_token(const Tensor& view) const;
  Tensor read(Kind kind, int64_t tokens, at::ScalarType type) const;
  void write(Kind kind, int64_t first, const Tensor& rows) const;

  CacheShape shape_;
  int64_t padded_ = padded_for_panels(shape_.head_dim);
  Tensor copy_;
};

}  // namespace headrace
