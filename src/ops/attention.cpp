#include "ops/attention.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/sizes.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

float scale_of(const AttentionShape& shape) {
  return 1 / std::sqrt(static_cast<float>(shape.head_dim));
}

void check(const AttentionShape& shape, std::span<const int64_t> starts, const Qkv& qkv,
           const Tensor& like_q, const Tensor& lse) {
  HEADRACE_CHECK(starts.size() > 1 && starts[0] == 0 && std::ranges::is_sorted(starts),
                 "attention: expected ascending starts from 0");
  const int64_t tokens = starts.back();
  const int64_t heads = lse.size(1);
  const int64_t kv_heads = qkv.k.size(1) / shape.head_dim;
  HEADRACE_CHECK(kv_heads > 0 && heads % kv_heads == 0 && shape.head_dim <= cpu::kMaxHeadDim,
                 "attention: cannot share {} key heads of size {} among {} heads", kv_heads,
                 shape.head_dim, heads);
  const at::ScalarType type = like_q.scalar_type();
  expect_rows("attention", "q", qkv.q, tokens, heads * shape.head_dim, type);
  expect_rows("attention", "k", qkv.k, tokens, kv_heads * shape.head_dim, type);
  expect_rows("attention", "v", qkv.v, tokens, kv_heads * shape.head_dim, type);
  expect_rows("attention", "the result", like_q, tokens, heads * shape.head_dim);
  expect_rows("attention", "lse", lse, tokens, heads, at::kFloat);
}

cpu::AttentionArgs kernel_args(const AttentionShape& shape, std::span<const int64_t> starts,
                               const Qkv& qkv, const Attended& attended) {
  return {to_matrix(qkv.q),        to_matrix(qkv.k), to_matrix(qkv.v), to_matrix(attended.out),
          to_matrix(attended.lse), starts,           shape.head_dim,   shape.window,
          scale_of(shape)};
}

// The reference's view of one sequence, as fp32 [kv_heads, heads of the group, length, width].
class Sequence {
 public:
  Sequence(const AttentionShape& shape, const Qkv& qkv, int64_t begin, int64_t end)
      : shape_(shape), kv_heads_(qkv.k.size(1) / shape.head_dim), begin_(begin), end_(end) {}

  Tensor read(const Tensor& rows) const {
    return rows.slice(0, begin_, end_)
        .to(at::kFloat)
        .reshape({end_ - begin_, kv_heads_, -1, shape_.head_dim})
        .permute({1, 2, 0, 3});
  }

  void write(const Tensor& rows, const Tensor& heads) const {
    rows.slice(0, begin_, end_).copy_(heads.permute({2, 0, 1, 3}).flatten(1));
  }

  Tensor scores(const Qkv& qkv) const {
    const Tensor seen = qkv.q.new_ones({end_ - begin_, end_ - begin_}, at::kBool).tril_();
    if (shape_.window > 0) seen.triu_(1 - shape_.window);
    return read(qkv.q)
        .matmul(read(qkv.k).mT())
        .mul_(scale_of(shape_))
        .masked_fill_(seen.logical_not(), -INFINITY);
  }

 private:
  AttentionShape shape_;
  int64_t kv_heads_;
  int64_t begin_;
  int64_t end_;
};

}  // namespace

Qkv split_qkv(const Tensor& joined, int64_t q_width) {
  const int64_t kv_width = (joined.size(1) - q_width) / 2;
  return {joined.narrow(1, 0, q_width), joined.narrow(1, q_width, kv_width),
          joined.narrow(1, q_width + kv_width, kv_width)};
}

void attention(const AttentionShape& shape, std::span<const int64_t> starts, const Qkv& qkv,
               const Attended& attended) {
  check(shape, starts, qkv, attended.out, attended.lse);
  if (const cpu::Kernels* kernels = kernels_for(qkv.q)) {
    kernels->attention(kernel_args(shape, starts, qkv, attended));
    return;
  }
  for (size_t i = 1; i < starts.size(); ++i) {
    const Sequence sequence(shape, qkv, starts[i - 1], starts[i]);
    const Tensor scores = sequence.scores(qkv);
    sequence.write(attended.lse, scores.logsumexp(-1, true));
    sequence.write(attended.out, scores.softmax(-1).matmul(sequence.read(qkv.v)));
  }
}

void attention_backward(const AttentionShape& shape, std::span<const int64_t> starts,
                        const Qkv& qkv, const Attended& attended, const Tensor& d_out,
                        const Qkv& d_qkv) {
  check(shape, starts, qkv, attended.out, attended.lse);
  check(shape, starts, d_qkv, d_out, attended.lse);
  if (const cpu::Kernels* kernels = kernels_for(qkv.q)) {
    const int64_t bytes =
        attention_workspace_bytes(starts.back(), attended.lse.size(1), shape.head_dim);
    const Tensor scratch = d_out.new_empty({bytes / 4}, at::kFloat);
    kernels->attention_backward(kernel_args(shape, starts, qkv, attended),
                                {to_matrix(d_out), to_matrix(d_qkv.q), to_matrix(d_qkv.k),
                                 to_matrix(d_qkv.v), scratch.data_ptr<float>()});
    return;
  }
  for (size_t i = 1; i < starts.size(); ++i) {
    const Sequence sequence(shape, qkv, starts[i - 1], starts[i]);
    const Tensor weights = sequence.scores(qkv).softmax(-1);
    const Tensor d_y = sequence.read(d_out);
    const Tensor d_weights = d_y.matmul(sequence.read(qkv.v).mT());
    const Tensor d_scores =
        d_weights.sub(d_weights.mul(weights).sum(-1, true)).mul_(weights).mul_(scale_of(shape));
    sequence.write(d_qkv.q, d_scores.matmul(sequence.read(qkv.k)));
    sequence.write(d_qkv.k, d_scores.mT().matmul(sequence.read(qkv.q)).sum(1, true));
    sequence.write(d_qkv.v, weights.mT().matmul(d_y).sum(1, true));
  }
}

int64_t attention_workspace_bytes(int64_t tokens, int64_t heads, int64_t head_dim) {
  return tokens * heads * 2 * round_up(head_dim, cpu::kAttentionPadding) * 4;
}

}  // namespace headrace
