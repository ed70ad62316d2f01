#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/attention/byte_head.h"
#include "kernels/cpu/attention/paged_bundles.h"

// Attention over the KV cache, for decoding and prefill alike. A query is one head of one token,
// and the queries of a key head share each read of its blocks. So do those of neighbouring
// sequences, for the spans that lie in the same blocks.
//
// The running softmax advances by spans of keys that start at fixed positions, and a span that a
// query cannot see changes nothing. So a result does not depend on how tokens are split into steps,
// or on what shares their reads.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kMaxTaskQueries = 4 * int64_t{kRowTileHeight};

template <class Head>
void store_in_blocks(const PagedArgs& args, int64_t kv_head) {
  using T = Head::Value;
  const Head head(args, kv_head);
  std::span<const PartialBlockCopy> copies(args.copies, args.copy_count);
  for (int64_t row = 0; row < args.k.rows; ++row) {
    const int32_t block = args.rows[row].block;
    if (block < 0) continue;
    const int64_t token = args.rows[row].position % kBlockTokens;
    if (!copies.empty() && copies[0].to == block) {
      std::memcpy(head.in(block), head.in(copies[0].from), head.bytes());
      copies = copies.subspan(1);
    }
    // Whole blocks are multiplied, and what an earlier owner left might not be finite.
    if (token == 0) std::memset(head.in(block), 0, head.bytes());
    head.store(row_of<T>(args.k, row) + kv_head * args.head_dim,
               row_of<T>(args.v, row) + kv_head * args.head_dim, block, token);
  }
}

// Queries of one key head, numbered by token and then by head.
struct QueryRange {
  int64_t kv_head = 0;
  int64_t first = 0;
  int64_t count = 0;
};

// They see the same blocks up to `end_key`, and look no further.
template <class Head>
class QueryRowTile {
 public:
  using T = Head::Value;
  using Weight = Head::Weight;

  QueryRowTile(const PagedArgs& args, const QueryRange& range, int64_t end_key,
               ScratchCursor& scratch)
      : args_(args),
        range_(range),
        queries_(scratch.take(range.count * padded_)),
        out_(scratch.take(range.count * padded_)) {
    std::fill_n(out_, range.count * padded_, 0.0F);
    for (int64_t i = 0; i < range.count; ++i) {
      head_.put_query(vector_of(args.q, i), i, range.count, queries_);
      const PagedRow& row = args.rows[(range.first + i) / group_];
      positions_[i] = row.position;
      last_keys_[i] = row.position + (args.looks_ahead ? row.ahead : 0);
      maxima_[i] = std::numeric_limits<float>::lowest();
      totals_[i] = Vec(0);
      first_key_ = std::min(first_key_, first_key_of(i));
      end_key_ = std::max(end_key_, std::min(last_keys_[i] + 1, end_key));
    }
  }

  int64_t first_key() const { return first_key_; }
  int64_t end_key() const { return end_key_; }

  // Goes on from where `other` has got to, with the queries that both have.
  void take_over(const QueryRowTile& other) {
    for (int64_t i = 0; i < range_.count; ++i) {
      const int64_t theirs = range_.first + i - other.range_.first;
      if (theirs < 0 || theirs >= other.range_.count) continue;
      maxima_[i] = other.maxima_[theirs];
      totals_[i] = other.totals_[theirs];
      for (int64_t at = 0; at < padded_; at += kPanelColumns) {
        std::copy_n(other.out_ + at * other.range_.count + theirs * kPanelColumns, kPanelColumns,
                    out_ + at * range_.count + i * kPanelColumns);
      }
    }
  }

  void attend(int64_t span) {
    const int64_t begin = std::max(span, round_down(first_key(), kBlockTokens));
    const int64_t keys = std::min(span + kKeySpan, round_up(end_key(), kBlockTokens)) - begin;
    if (keys <= 0) return;
    const int64_t rows = range_.count;
    alignas(64) float scores[kRowTileHeight * kKeySpan];
    alignas(64) Weight weights[kRowTileHeight * kKeySpan];
    KeySpan own{keys / kBlockTokens};
    for (int64_t i = 0, key = begin; i < own.count; ++i, key += kBlockTokens) {
      own.heads[i] = head_.in(table_[key / kBlockTokens]);
      own.next[i] = head_.in(table_[std::min(key + kKeySpan, end_key() - 1) / kBlockTokens]);
    }
    head_.score(own, queries_, rows, scores);
    for (int64_t i = 0; i < rows; ++i) weigh(i, begin, keys, scores, weights);
    head_.add_values(own, weights, rows, out_);
  }

  void finish() const {
    for (int64_t i = 0; i < range_.count; ++i) {
      const float total = sum_lanes(totals_[i]);
      if (args_.lse.data != nullptr) {
        const int64_t query = range_.first + i;
        row_of<float>(args_.lse, query / group_)[range_.kv_head * group_ + query % group_] =
            maxima_[i] + std::log(total);
      }
      const Vec factor(1 / total);
      T* to = vector_of(args_.out, i);
      for_each_in_row_tile(padded_, i, range_.count, [&](int64_t at, int64_t offset) {
        const int64_t count = std::min(kLanes, args_.head_dim - at);
        if (count > 0) store(to + at, load(out_ + offset) * factor, count);
      });
    }
  }

 private:
  T* vector_of(const Matrix& matrix, int64_t i) const {
    const int64_t query = range_.first + i;
    return row_of<T>(matrix, query / group_) +
           (range_.kv_head * group_ + query % group_) * args_.head_dim;
  }

  int64_t first_key_of(int64_t i) const {
    return args_.window == 0 ? 0 : std::max<int64_t>(positions_[i] + 1 - args_.window, 0);
  }

  void weigh(int64_t i, int64_t begin, int64_t keys, float* scores, Weight* weights) {
    const int64_t rows = range_.count;
    const Vec hidden(-std::numeric_limits<float>::infinity());
    if (first_key_of(i) > begin || last_keys_[i] < begin + keys - 1) {
      const Vec low(static_cast<float>(first_key_of(i) - begin));
      const Vec high(static_cast<float>(last_keys_[i] - begin));
      for_each_in_row_tile(keys, i, rows, [&](int64_t at, int64_t offset) {
        const Vec key = Vec::arange(static_cast<float>(at), 1.0F);
        store(scores + offset,
              Vec::blendv(load(scores + offset), hidden, (key < low) | (key > high)));
      });
    }
    Vec largest = hidden;
    for_each_in_row_tile(keys, i, rows, [&](int64_t, int64_t offset) {
      largest = larger(largest, load(scores + offset));
    });
    const float maximum = max_lanes(largest) * args_.scale;
    if (maximum > maxima_[i]) {
      const Vec factor = exp(Vec(std::exchange(maxima_[i], maximum) - maximum));
      totals_[i] = totals_[i] * factor;
      for_each_in_row_tile(padded_, i, rows, [&](int64_t, int64_t offset) {
        store(out_ + offset, load(out_ + offset) * factor);
      });
    }
    const Vec scale(args_.scale);
    const Vec shift(maxima_[i]);
    Vec total = totals_[i];
    for_each_in_row_tile(keys, i, rows, [&](int64_t, int64_t offset) {
      const Vec weight = exp(at::vec::fmsub(load(scores + offset), scale, shift));
      total = total + weight;
      store(weights + offset, weight);
    });
    totals_[i] = total;
  }

  const PagedArgs& args_;
  const QueryRange range_;
  const int64_t group_ = args_.q.cols / args_.k.cols;
  const int64_t padded_ = padded_for_panels(args_.head_dim);
  const int32_t* table_ = args_.tables + args_.rows[range_.first / group_].table;
  const Head head_{args_, range_.kv_head};
  float* queries_;
  float* out_;
  int64_t first_key_ = INT64_MAX;
  int64_t end_key_ = 0;
  int64_t positions_[kRowTileHeight];
  int64_t last_keys_[kRowTileHeight];
  float maxima_[kRowTileHeight];  // Of the scaled scores so far.
  Vec totals_[kRowTileHeight];
};

// Several row tiles take each span in turn, while it is in the cache.
template <class Head>
class QueryRowTiles {
 public:
  QueryRowTiles(const PagedArgs& args, const QueryRange& range, int64_t end_key,
                ScratchCursor& scratch) {
    const RowTiles split(range.count);
    for (int64_t i = 0; i < split.count(); ++i) {
      const QueryRange own{range.kv_head, range.first + split.first_row(i), split.rows(i)};
      const QueryRowTile<Head>& row_tile = row_tiles_[i].emplace(args, own, end_key, scratch);
      begin_ = std::min(begin_, round_down(row_tile.first_key(), kKeySpan));
      end_ = std::max(end_, row_tile.end_key());
    }
  }

  void take_over(const QueryRowTiles& other) {
    for (std::optional<QueryRowTile<Head>>& row_tile : row_tiles_) {
      if (!row_tile) continue;
      QueryRowTile<Head>& own = *row_tile;
      for (const std::optional<QueryRowTile<Head>>& theirs : other.row_tiles_) {
        if (theirs) own.take_over(*theirs);
      }
    }
  }

  void attend(int64_t first_key) {
    for (int64_t span = std::max(begin_, first_key); span < end_; span += kKeySpan) {
      for (std::optional<QueryRowTile<Head>>& row_tile : row_tiles_) {
        if (row_tile) row_tile->attend(span);
      }
    }
  }

  void finish() const {
    for (const std::optional<QueryRowTile<Head>>& row_tile : row_tiles_) {
      if (row_tile) row_tile->finish();
    }
  }

 private:
  std::optional<QueryRowTile<Head>> row_tiles_[kMaxTaskQueries / kRowTileHeight];
  int64_t begin_ = INT64_MAX;
  int64_t end_ = 0;
};

template <class Head>
void attend_queries(const PagedArgs& args, int64_t kv_head, const QueryBundle& bundle) {
  const int64_t group = args.q.cols / args.k.cols;
  const int64_t end = bundle.first + bundle.count;
  ScratchCursor scratch;
  QueryRowTiles<Head> shared(args,
                             {kv_head, bundle.first, bundle.shared_keys > 0 ? bundle.count : 0},
                             bundle.shared_keys, scratch);
  shared.attend(0);
  for (int64_t first = bundle.first, next = 0; first < end; first = next) {
    next = std::min(end_of_run(args, first / group, ceil_div(end, group)) * group, end);
    ScratchCursor rest = scratch;
    QueryRowTiles<Head> own(args, {kv_head, first, next - first}, INT64_MAX, rest);
    own.take_over(shared);
    own.attend(bundle.shared_keys);
    own.finish();
  }
}

template <class Body>
void with_head(const PagedArgs& args, const Body& body) {
  with_type(args.k.dtype, [&]<class T>(T) {
    args.is_int8 ? body.template operator()<Int8Head<T>>()
                 : body.template operator()<PlainHead<T>>();
  });
}

inline void paged_store(const PagedArgs& args) {
  with_head(args, [&]<class Head>() {
    parallel_for(args.k.cols / args.head_dim,
                 [&](int64_t kv_head) { store_in_blocks<Head>(args, kv_head); });
  });
}

inline void paged_attention(const PagedArgs& args) {
  const int64_t kv_heads = args.k.cols / args.head_dim;
  const int64_t group = args.q.cols / args.k.cols;
  const int64_t most =
      std::min(ceil_div(args.q.rows * group * kv_heads, thread_count()), kMaxTaskQueries);
  const std::vector<QueryBundle> bundles = bundle_queries(args, most, kKeySpan);
  const int64_t count = std::ssize(bundles);
  with_head(args, [&]<class Head>() {
    parallel_for(kv_heads * count, [&](int64_t task) {
      attend_queries<Head>(args, task / count, bundles[task % count]);
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
