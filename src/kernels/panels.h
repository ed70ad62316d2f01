#pragma once

#include "formats/panels.h"

namespace headrace {

// A block of the KV cache has, for each layer and each key head, the keys as panels of tokens and
// then the values as panels of dimensions.
inline constexpr int64_t kBlockTokens = 32;

// Where a head's keys start in a layer of a block. `padded_dim` is that of a head.
HEADRACE_ANYWHERE int64_t keys_in_block(int64_t kv_head, int64_t padded_dim) {
  return 2 * kv_head * kBlockTokens * padded_dim;
}

HEADRACE_ANYWHERE int64_t values_in_block(int64_t kv_head, int64_t padded_dim) {
  return (2 * kv_head + 1) * kBlockTokens * padded_dim;
}

// In int8, a word of those panels has four codes, each its value plus 128. After a head's codes
// come the bf16 scales of each token's key, and then of each token's value. These count in bytes.
struct ByteHead {
  int64_t padded_dim;

  HEADRACE_ANYWHERE int64_t bytes() const { return value_scale(kBlockTokens); }
  HEADRACE_ANYWHERE int64_t key(int64_t token, int64_t at) const {
    return place(token, at, padded_dim);
  }
  HEADRACE_ANYWHERE int64_t value(int64_t token, int64_t at) const {
    return kBlockTokens * padded_dim + place(at, token, kBlockTokens);
  }
  HEADRACE_ANYWHERE int64_t key_scale(int64_t token) const {
    return 2 * (kBlockTokens * padded_dim + token);
  }
  HEADRACE_ANYWHERE int64_t value_scale(int64_t token) const {
    return key_scale(kBlockTokens + token);
  }

 private:
  HEADRACE_ANYWHERE static int64_t place(int64_t col, int64_t at, int64_t depth) {
    return (col / kPanelColumns * depth + at - at % 4) * kPanelColumns + col % kPanelColumns * 4 +
           at % 4;
  }
};

}  // namespace headrace
