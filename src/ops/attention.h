#pragma once

#include "ops/tensor.h"

// Causal attention within packed sequences, scaled by 1 / sqrt(head_dim). `starts` holds the first
// row of each sequence, and then the number of rows. Consecutive query heads share a key head.
namespace headrace {

struct AttentionShape {
  int64_t head_dim = 0;
  int64_t window = 0;  // A query sees this many keys, its own included. 0 is all.
};

struct Qkv {
  Tensor q;  // [tokens, heads * head_dim]
  Tensor k;  // [tokens, kv_heads * head_dim]
  Tensor v;
};

struct Attended {
  Tensor out;  // As q.
  Tensor lse;  // fp32 [tokens, heads]: the logsumexp of the scores.
};

// Views of rows that hold q, k and v side by side.
Qkv split_qkv(const Tensor& joined, int64_t q_width);

void attention(const AttentionShape& shape, std::span<const int64_t> starts, const Qkv& qkv,
               const Attended& attended);

void attention_backward(const AttentionShape& shape, std::span<const int64_t> starts,
                        const Qkv& qkv, const Attended& attended, const Tensor& d_out,
                        const Qkv& d_qkv);

int64_t attention_workspace_bytes(int64_t tokens, int64_t heads, int64_t head_dim);

}  // namespace headrace
