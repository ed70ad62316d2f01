#include "ops/attention/attention.h"

#include <ATen/ops/arange.h>

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"
#include "ops/attention/flash_attention.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

void check(const AttentionShape& shape, const Sequences& sequences, const Qkv& qkv,
           const Tensor& like_q, const Tensor& lse) {
  const int64_t tokens = sequences.starts().back();
  const int64_t heads = lse.size(1);
  const int64_t kv_heads = qkv.k.size(1) / shape.head_dim;
  HEADRACE_CHECK(kv_heads > 0 && heads % kv_heads == 0 && shape.head_dim <= kMaxHeadDim,
                 "attention: cannot share {} key heads of size {} among {} heads", kv_heads,
                 shape.head_dim, heads);
  HEADRACE_CHECK(lse.is_cpu() == sequences.groups().empty(),
                 "attention: the sequences are not on {}", lse.device().str());
  HEADRACE_CHECK(shape.mask == Mask::kNone || sequences.starts() == sequences.key_starts(),
                 "attention: cross-attention cannot be causal");
  const at::ScalarType type = like_q.scalar_type();
  expect_rows("attention", "q", qkv.q, tokens, heads * shape.head_dim, type);
  const int64_t keys = sequences.key_starts().back();
  expect_rows("attention", "k", qkv.k, keys, kv_heads * shape.head_dim, type);
  expect_rows("attention", "v", qkv.v, keys, kv_heads * shape.head_dim, type);
  expect_rows("attention", "the result", like_q, tokens, heads * shape.head_dim);
  expect_rows("attention", "lse", lse, tokens, heads, at::kFloat);
}

AttentionArgs kernel_args(const AttentionShape& shape, const Sequences& sequences, const Qkv& qkv,
                          const Attended& attended) {
  return {to_matrix(qkv.q),
          to_matrix(qkv.k),
          to_matrix(qkv.v),
          to_matrix(attended.out),
          to_matrix(attended.lse),
          sequences.starts(),
          shape.head_dim,
          shape.window,
          shape.scale(),
          sequences.key_starts(),
          shape.mask != Mask::kNone,
          sequences.last_keys(shape).empty() ? nullptr : sequences.last_keys(shape).data()};
}

bool goes_to_flash(const AttentionShape& shape, const Sequences& sequences, const Qkv& qkv) {
  return flash_takes(qkv.q.scalar_type(), shape.head_dim) && sequences.last_keys(shape).empty() &&
         qkv.k.size(0) > 0;
}

std::vector<Sequences::Group> groups_of(std::span<const int64_t> starts, c10::Device device) {
  HEADRACE_CHECK(starts.size() > 1 && starts[0] == 0 && std::ranges::is_sorted(starts),
                 "attention: expected ascending starts from 0");
  std::vector<Sequences::Group> groups;
  const int64_t count = device.is_cpu() ? 0 : std::ssize(starts) - 1;
  for (int64_t first = 0; first < count; first += Sequences::kMaxGroup) {
    const auto own = starts.subspan(first, std::min(Sequences::kMaxGroup, count - first) + 1);
    Sequences::Group& group = groups.emplace_back(Sequences::Group{own.front(), own.back()});
    for (size_t i = 1; i < own.size(); ++i) {
      group.longest = std::max(group.longest, own[i] - own[i - 1]);
    }
    group.starts = to_tensor(own, c10::kCPU).sub_(group.begin).to(at::kInt).to(device);
  }
  return groups;
}

// The reference takes this many queries at a time, so its scores grow with the length alone.
int64_t queries_at_once(int64_t length, int64_t heads) {
  return std::clamp<int64_t>((int64_t{1} << 24) / std::max<int64_t>(length * heads, 1), 16, 256);
}

// The reference's view of one sequence, as fp32 [kv_heads, heads of the group, length, width].
class Sequence {
 public:
  // Of all rows.
  Sequence(const AttentionShape& shape, const Qkv& qkv, std::span<const int64_t> last_keys = {})
      : shape_(shape),
        kv_heads_(qkv.k.size(1) / shape.head_dim),
        last_keys_(last_keys),
        q_(read(qkv.q)),
        k_(read(qkv.k)),
        v_(read(qkv.v)) {}

  Tensor read(const Tensor& rows) const {
    return rows.to(at::kFloat)
        .reshape(
            {rows.size(0), kv_heads_, rows.size(1) / kv_heads_ / shape_.head_dim, shape_.head_dim})
        .permute({1, 2, 0, 3});
  }

  // From the row `first` on.
  static void write(const Tensor& rows, const Tensor& heads, int64_t first = 0) {
    rows.narrow(0, first, heads.size(2)).copy_(heads.permute({2, 0, 1, 3}).flatten(1));
  }

  // Calls body(first, scores, q, k, v) for some queries at a time, with the keys up to the last
  // that they see.
  template <class Body>
  void for_each_block(const Body& body) const {
    const int64_t step = queries_at_once(k_.size(2), q_.size(0) * q_.size(1));
    const int64_t earlier = k_.size(2) - q_.size(2);
    for (int64_t first = 0; first < q_.size(2); first += step) {
      const Tensor q = q_.slice(2, first, first + step);
      const int64_t count = q.size(2);
      int64_t end =
          last_keys_.empty() ? earlier + first + count : last_keys_[first + count - 1] + 1;
      if (shape_.mask == Mask::kNone) end = k_.size(2);
      Tensor seen = q_.new_ones({count, end}, at::kBool);
      if (!last_keys_.empty()) {
        const Tensor keys = at::arange(end, q.options().dtype(at::kLong));
        seen = keys.le(to_tensor(last_keys_.subspan(first, count), q.device()).unsqueeze(1));
      } else if (shape_.mask != Mask::kNone) {
        seen.tril_(earlier + first);
      }
      if (shape_.window > 0) seen.triu_(earlier + first + 1 - shape_.window);
      const Tensor k = k_.slice(2, 0, end);
      body(first, q.matmul(k.mT()).mul_(shape_.scale()).masked_fill_(seen.logical_not(), -INFINITY),
           q, k, v_.slice(2, 0, end));
    }
  }

  // The lse may be absent.
  void attend(const Attended& attended) const {
    for_each_block(
        [&](int64_t first, const Tensor& scores, const Tensor&, const Tensor&, const Tensor& v) {
          if (attended.lse.defined()) write(attended.lse, scores.logsumexp(-1, true), first);
          write(attended.out, scores.softmax(-1).matmul(v), first);
        });
  }

  Tensor zeros_like_keys() const { return k_.new_zeros(k_.sizes()); }

 private:
  AttentionShape shape_;
  int64_t kv_heads_;
  std::span<const int64_t> last_keys_;
  Tensor q_;
  Tensor k_;
  Tensor v_;
};

// The rows of one of several sequences.
struct OneOf {
  const Sequences& sequences;
  size_t index;

  Tensor queries(const Tensor& all) const {
    return all.slice(0, sequences.starts()[index], sequences.starts()[index + 1]);
  }
  Tensor keys(const Tensor& all) const {
    return all.slice(0, sequences.key_starts()[index], sequences.key_starts()[index + 1]);
  }
  Sequence view(const AttentionShape& shape, const Qkv& qkv) const {
    const std::span<const int64_t> last_keys = sequences.last_keys(shape);
    return {shape,
            {queries(qkv.q), keys(qkv.k), keys(qkv.v)},
            last_keys.empty() ? last_keys : last_keys.subspan(sequences.starts()[index])};
  }
};

}  // namespace

Sequences::Sequences(std::vector<int64_t> starts, c10::Device device,
                     std::vector<int64_t> last_keys)
    : starts_(std::move(starts)),
      key_starts_(starts_),
      last_keys_(std::move(last_keys)),
      groups_(groups_of(starts_, device)),
      key_groups_(groups_) {
  HEADRACE_CHECK(last_keys_.empty() || std::ssize(last_keys_) == starts_.back(),
                 "attention: expected a last key for each of {} rows", starts_.back());
}

Sequences::Sequences(std::vector<int64_t> starts, std::vector<int64_t> key_starts,
                     c10::Device device)
    : starts_(std::move(starts)),
      key_starts_(std::move(key_starts)),
      groups_(groups_of(starts_, device)),
      key_groups_(groups_of(key_starts_, device)) {
  HEADRACE_CHECK(starts_.size() == key_starts_.size(), "attention: each sequence needs its keys");
}

Qkv split_qkv(const Tensor& joined, int64_t q_width) {
  const int64_t kv_width = (joined.size(1) - q_width) / 2;
  return {joined.narrow(1, 0, q_width), joined.narrow(1, q_width, kv_width),
          joined.narrow(1, q_width + kv_width, kv_width)};
}

void attention(const AttentionShape& shape, const Sequences& sequences, const Qkv& qkv,
               const Attended& attended) {
  check(shape, sequences, qkv, attended.out, attended.lse);
  const Kernels* kernels =
      kernels_for(Operation::kAttention, {qkv.q, qkv.k, qkv.v, attended.out, attended.lse});
  if (kernels != nullptr && qkv.q.is_cpu()) {
    kernels->attention(kernel_args(shape, sequences, qkv, attended));
    return;
  }
  if (kernels != nullptr && goes_to_flash(shape, sequences, qkv)) {
    flash_attention(shape, sequences, qkv, attended);
    return;
  }
  for (OneOf own{sequences, 0}; own.index + 1 < sequences.starts().size(); ++own.index) {
    own.view(shape, qkv).attend({own.queries(attended.out), own.queries(attended.lse)});
  }
}

void attention_backward(const AttentionShape& shape, const Sequences& sequences, const Qkv& qkv,
                        const Attended& attended, const Tensor& d_out, const Qkv& d_qkv) {
  check(shape, sequences, qkv, attended.out, attended.lse);
  check(shape, sequences, d_qkv, d_out, attended.lse);
  const Kernels* kernels = kernels_for(
      Operation::kAttention,
      {qkv.q, qkv.k, qkv.v, attended.out, attended.lse, d_out, d_qkv.q, d_qkv.k, d_qkv.v});
  if (kernels != nullptr && qkv.q.is_cpu()) {
    const int64_t bytes =
        attention_workspace_bytes(qkv.k.size(0), attended.lse.size(1), shape.head_dim, {});
    const Tensor scratch = d_out.new_empty({bytes / 4}, at::kFloat);
    kernels->attention_backward(kernel_args(shape, sequences, qkv, attended),
                                {to_matrix(d_out), to_matrix(d_qkv.q), to_matrix(d_qkv.k),
                                 to_matrix(d_qkv.v), scratch.data_ptr<float>()});
    return;
  }
  if (kernels != nullptr && goes_to_flash(shape, sequences, qkv)) {
    flash_attention_backward(shape, sequences, qkv, attended, d_out, d_qkv);
    return;
  }
  for (OneOf own{sequences, 0}; own.index + 1 < sequences.starts().size(); ++own.index) {
    const Sequence sequence = own.view(shape, qkv);
    const Tensor d_all = sequence.read(own.queries(d_out));
    const Tensor d_k = sequence.zeros_like_keys();
    const Tensor d_v = sequence.zeros_like_keys();
    sequence.for_each_block([&](int64_t first, const Tensor& scores, const Tensor& q,
                                const Tensor& k, const Tensor& v) {
      // With a sink, they add up to less than one.
      const Tensor lse = own.queries(attended.lse).narrow(0, first, q.size(2));
      const Tensor weights = scores.sub_(lse.t().unflatten(0, {q.size(0), -1}).unsqueeze(3)).exp_();
      const Tensor d_y = d_all.narrow(2, first, q.size(2));
      const Tensor d_scores = d_y.matmul(v.mT());
      d_scores.sub_(d_scores.mul(weights).sum(-1, true)).mul_(weights).mul_(shape.scale());
      Sequence::write(own.queries(d_qkv.q), d_scores.matmul(k), first);
      d_k.narrow(2, 0, k.size(2)).add_(d_scores.mT().matmul(q).sum(1, true));
      d_v.narrow(2, 0, k.size(2)).add_(weights.mT().matmul(d_y).sum(1, true));
    });
    Sequence::write(own.keys(d_qkv.k), d_k);
    Sequence::write(own.keys(d_qkv.v), d_v);
  }
}

void attention_of_last(const AttentionShape& shape, const Qkv& qkv, const Attended& attended) {
  Sequence(shape, qkv).attend(attended);
}

// Beside the keys and the values in fp32, a product copies one of them for every head.
int64_t last_attention_workspace_bytes(int64_t queries, int64_t keys, int64_t heads,
                                       int64_t kv_heads, int64_t head_dim) {
  const int64_t scores = heads * keys * std::min(queries, queries_at_once(keys, heads) + 1);
  return ((keys * (2 * kv_heads + heads) + 5 * queries * heads) * head_dim + 5 * scores) * 4;
}

int64_t attention_workspace_bytes(int64_t tokens, int64_t heads, int64_t head_dim,
                                  const Method& method) {
  const bool flash = flash_takes(scalar_type(method.precision), head_dim);
  const int64_t tuned = method.on_gpu
                            ? flash_workspace_bytes(tokens, heads, head_dim)
                            : tokens * heads * 2 * round_up(head_dim, kAttentionPadding) * 4;
  if (!method.references && (flash || !method.on_gpu)) return tuned;
  // A shorter sequence takes more queries at once, but has no more scores than this.
  const int64_t scores = heads * tokens * std::min(tokens, queries_at_once(tokens, heads) + 1);
  return std::max(tuned, (8 * tokens * heads * head_dim + 5 * scores) * 4);
}

}  // namespace headrace
