#pragma once

#include "ops/attention/attention.h"

// Attention on a GPU, through ATen's variable-length flash attention. Its backward pass adds with
// atomics, so its last bits differ from run to run.
namespace headrace {

bool flash_takes(at::ScalarType type, int64_t head_dim);

void flash_attention(const AttentionShape& shape, const Sequences& sequences, const Qkv& qkv,
                     const Attended& attended);

// As attention_of_last. `starts` is int32 [[0, queries], [0, keys]] on the device.
void flash_attention_of_last(const AttentionShape& shape, const Tensor& starts, const Qkv& qkv,
                             const Attended& attended);

void flash_attention_backward(const AttentionShape& shape, const Sequences& sequences,
                              const Qkv& qkv, const Attended& attended, const Tensor& d_out,
                              const Qkv& d_qkv);

int64_t flash_workspace_bytes(int64_t tokens, int64_t heads, int64_t head_dim);

}  // namespace headrace
