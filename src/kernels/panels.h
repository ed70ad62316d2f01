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

}  // namespace headrace
