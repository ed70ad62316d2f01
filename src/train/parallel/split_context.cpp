#include "train/parallel/split_context.h"

#include "base/error.h"
#include "plan/training/shards.h"

namespace headrace {
namespace {

std::span<const int64_t> own_tokens(std::span<const int64_t> all, const Group& group) {
  const auto first_of = [&](int32_t rank) {
    return all.begin() + SplitContext::first_token_of(rank, group.size(), std::ssize(all));
  };
  return {first_of(group.rank()), first_of(group.rank() + 1)};
}

// Turns a matrix with this rank's tokens and every head into one with every token and this rank's
// heads, and back.
class Trade {
 public:
  Trade(const Group& group, int64_t tokens, const AttentionShape& shape, const Qkv& qkv)
      : group_(group),
        tokens_(tokens),
        head_dim_(shape.head_dim),
        shares_(qkv.q.size(1) / head_dim_, qkv.k.size(1) / head_dim_, group.size()) {}

  Tensor to_heads(const Tensor& own) const {
    const Tensor sent = own.new_empty({own.numel()});
    std::vector<int64_t> counts;
    for_each_rank(own, sent, [&](const Tensor& columns, const Tensor& packed) {
      counts.push_back(packed.copy_(columns).numel());
    });
    Tensor whole = new_whole(own);
    group_.all_to_all(sent, counts, whole, counts_of(whole));
    return whole;
  }

  void to_tokens(const Tensor& whole, const Tensor& own) const {
    const Tensor received = own.new_empty({own.numel()});
    std::vector<int64_t> counts;
    for_each_rank(own, received, [&](const Tensor& columns, const Tensor& /*packed*/) {
      counts.push_back(columns.numel());
    });
    group_.all_to_all(whole, counts_of(whole), received, counts);
    for_each_rank(own, received,
                  [](const Tensor& columns, const Tensor& packed) { columns.copy_(packed); });
  }

  Qkv to_heads(const Qkv& own) const {
    return {to_heads(own.q), to_heads(repeated(own.k)), to_heads(repeated(own.v))};
  }

  // The gradient of a key head is the sum of those of its repeats.
  void keys_to_tokens(const Tensor& whole, const Tensor& own) const {
    if (shares_.repeats == 1) {
      to_tokens(whole, own);
      return;
    }
    const Tensor each = new_rows(own, own.size(1) * shares_.repeats);
    to_tokens(whole, each);
    own.copy_(each.view({own.size(0), -1, shares_.repeats, head_dim_}).sum(2).flatten(1));
  }

  Tensor new_whole(const Tensor& own) const {
    const int32_t rank = group_.rank();
    return own.new_empty({tokens_, first_column(own, rank + 1) - first_column(own, rank)});
  }

 private:
  int64_t first_column(const Tensor& own, int32_t rank) const {
    return own.size(1) / shares_.key_heads * shares_.first_of(rank);
  }

  // Calls use(the columns of that rank's heads, their place in `flat`).
  template <class Use>
  void for_each_rank(const Tensor& own, const Tensor& flat, const Use& use) const {
    for (int32_t rank = 0; rank < group_.size(); ++rank) {
      const Tensor columns = own.slice(1, first_column(own, rank), first_column(own, rank + 1));
      use(columns,
          flat.narrow(0, own.size(0) * first_column(own, rank), columns.numel()).view_as(columns));
    }
  }

  std::vector<int64_t> counts_of(const Tensor& whole) const {
    std::vector<int64_t> counts(group_.size());
    for (int32_t rank = 0; rank < group_.size(); ++rank) {
      counts[rank] =
          whole.size(1) * (SplitContext::first_token_of(rank + 1, group_.size(), tokens_) -
                           SplitContext::first_token_of(rank, group_.size(), tokens_));
    }
    return counts;
  }

  Tensor repeated(const Tensor& keys) const {
    return keys.unflatten(1, {-1, 1, head_dim_}).expand({-1, -1, shares_.repeats, -1}).flatten(1);
  }

  const Group& group_;
  int64_t tokens_;
  int64_t head_dim_;
  HeadShares shares_;
};

}  // namespace

SplitContext::SplitContext(std::span<const int64_t> ids, std::vector<int64_t> starts,
                           std::span<const Rope> ropes, c10::Device device, Group group,
                           const MediaTokens& media, std::vector<int64_t> last_keys)
    : Context(own_tokens(ids, group), own_tokens(restarting_positions(starts), group), ropes,
              device, media),
      sequences_(std::move(starts), device, std::move(last_keys)),
      group_(std::move(group)) {}

const Scans& SplitContext::scans() const { fail("a recurrent layer cannot be split"); }

void SplitContext::attend(const AttentionShape& shape, const Qkv& qkv,
                          const Attended& attended) const {
  const Trade trade(group_, sequences_.starts().back(), shape, qkv);
  const Attended whole{trade.new_whole(attended.out), trade.new_whole(attended.lse)};
  attention(shape, sequences_, trade.to_heads(qkv), whole);
  trade.to_tokens(whole.out, attended.out);
  trade.to_tokens(whole.lse, attended.lse);
}

void SplitContext::attend_backward(const AttentionShape& shape, const Qkv& qkv,
                                   const Attended& attended, const Tensor& d_out,
                                   const Qkv& d_qkv) const {
  const Trade trade(group_, sequences_.starts().back(), shape, qkv);
  const Qkv whole = trade.to_heads(qkv);
  const Attended whole_attended{trade.to_heads(attended.out), trade.to_heads(attended.lse)};
  const auto like = [](const Tensor& other) { return new_rows(other, other.size(1)); };
  const Qkv d_whole{like(whole.q), like(whole.k), like(whole.v)};
  attention_backward(shape, sequences_, whole, whole_attended, trade.to_heads(d_out), d_whole);
  trade.to_tokens(d_whole.q, d_qkv.q);
  trade.keys_to_tokens(d_whole.k, d_qkv.k);
  trade.keys_to_tokens(d_whole.v, d_qkv.v);
}

}  // namespace headrace
