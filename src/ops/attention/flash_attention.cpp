#include "ops/attention/flash_attention.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>

#include "base/sizes.h"

namespace headrace {
namespace {

// The arguments of the call for one group.
class FlashCall {
 public:
  FlashCall(const AttentionShape& shape, const Sequences::Group& group)
      : shape_(shape), group_(group) {}

  Tensor rows(const Tensor& all) const { return all.slice(0, group_.begin, group_.end); }

  // [rows, heads, head_dim]. The kernels read 16 bytes at a time, and ATen does not check that they
  // can.
  Tensor heads(const Tensor& all) const {
    const Tensor view = rows(all).unflatten(1, {-1, shape_.head_dim});
    const bool aligned =
        reinterpret_cast<uintptr_t>(view.data_ptr()) % 16 == 0 && view.stride(0) % 8 == 0;
    return aligned ? view : view.clone(at::MemoryFormat::Contiguous);
  }

  // It is only a bound. At 1, ATen takes the call for decoding, and lays the results out otherwise.
  int64_t longest() const { return std::max<int64_t>(group_.longest, 2); }
  // The keys before a query's own.
  int64_t window_left() const {
    return shape_.window > 0 && shape_.window < longest() ? shape_.window - 1 : -1;
  }

  bool is_causal() const { return shape_.mask != Mask::kNone; }
  int64_t window_right() const { return is_causal() ? 0 : -1; }

  // The result and its logsumexp. The mask puts the last query beside the last key.
  std::pair<Tensor, Tensor> forward(const Tensor& q, const Tensor& q_starts, int64_t longest_q,
                                    const Qkv& qkv) const {
    const auto results = at::_flash_attention_forward(
        q, heads(qkv.k), heads(qkv.v), q_starts, group_.starts, longest_q, longest(),
        /*dropout_p=*/0, is_causal(), /*return_debug_mask=*/false,
        std::optional<double>(shape_.scale()), std::optional(window_left()),
        std::optional(window_right()));
    return {std::get<0>(results), std::get<1>(results)};
  }

 private:
  const AttentionShape& shape_;
  const Sequences::Group& group_;
};

}  // namespace

bool flash_takes(at::ScalarType type, int64_t head_dim) {
  return type == at::kBFloat16 && head_dim % 8 == 0 && head_dim <= 256;
}

void flash_attention(const AttentionShape& shape, const Sequences& sequences, const Qkv& qkv,
                     const Attended& attended) {
  for (size_t i = 0; const Sequences::Group& group : sequences.groups()) {
    const FlashCall call(shape, group);
    const FlashCall keys(shape, sequences.key_groups()[i++]);
    const auto [out, lse] = keys.forward(call.heads(qkv.q), group.starts, call.longest(), qkv);
    call.rows(attended.out).copy_(out.flatten(1));
    call.rows(attended.lse).copy_(lse.t());
  }
}

void flash_attention_of_last(const AttentionShape& shape, const Tensor& starts, const Qkv& qkv,
                             const Attended& attended) {
  const Sequences::Group keys{0, qkv.k.size(0), qkv.k.size(0), starts[1]};
  const FlashCall call(shape, keys);
  const Sequences::Group queries{0, qkv.q.size(0), qkv.q.size(0), starts[0]};
  const auto [out, lse] =
      call.forward(FlashCall(shape, queries).heads(qkv.q), queries.starts, queries.longest, qkv);
  attended.out.copy_(out.flatten(1));
  if (attended.lse.defined()) attended.lse.copy_(lse.t());
}

void flash_attention_backward(const AttentionShape& shape, const Sequences& sequences,
                              const Qkv& qkv, const Attended& attended, const Tensor& d_out,
                              const Qkv& d_qkv) {
  // Without dropout it is not read.
  const Tensor random_state = d_out.new_empty({2}, at::kUInt64);
  for (size_t i = 0; const Sequences::Group& group : sequences.groups()) {
    const Sequences::Group& key_group = sequences.key_groups()[i++];
    const FlashCall call(shape, group);
    const FlashCall keys(shape, key_group);
    const auto [d_q, d_k, d_v] = at::_flash_attention_backward(
        call.heads(d_out), call.heads(qkv.q), keys.heads(qkv.k), keys.heads(qkv.v),
        call.heads(attended.out), call.rows(attended.lse).t().contiguous(), group.starts,
        key_group.starts, call.longest(), keys.longest(), /*dropout_p=*/0, call.is_causal(),
        random_state, random_state, shape.scale(), keys.window_left(), keys.window_right());
    call.rows(d_qkv.q).copy_(d_q.flatten(1));
    keys.rows(d_qkv.k).copy_(d_k.flatten(1));
    keys.rows(d_qkv.v).copy_(d_v.flatten(1));
  }
}

// The backward pass holds d_q in fp32 with padding, and then in bf16 d_q, d_k and d_v for every
// query head. Where heads share keys, the sums of the last two are at most half of that again.
int64_t flash_workspace_bytes(int64_t tokens, int64_t heads, int64_t head_dim) {
  const int64_t padded = tokens + 128 * std::min(Sequences::kMaxGroup, ceil_div(tokens, 2));
  const int64_t padded_dim = round_up(head_dim, head_dim <= 128 ? 32 : 64);
  return heads * (padded * (padded_dim + 1) * 4 + tokens * (head_dim * 8 + 4));
}

}  // namespace headrace
