#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/attention/paged_bundles.h"
#include "kernels/cpu/matmul/panel_tile.h"

// Attention over the KV cache, for decoding and prefill alike. A query is one head of one token,
// and the queries of a key head share each read of its blocks. So do those of neighbouring
// sequences, for the spans that lie in the same blocks.
//
// The running softmax advances by spans of keys that start at fixed positions, and a span that a
// query cannot see changes nothing. So a result does not depend on how tokens are split into steps,
// or on what shares their reads.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kKeySpan = 4 * kBlockTokens;
inline constexpr int64_t kMaxTaskQueries = 4 * int64_t{kRowTileHeight};

template <class T>
void store_in_blocks(const PagedArgs& args, int64_t kv_head) {
  const int64_t padded = padded_for_panels(args.head_dim);
  constexpr DType kType = std::is_same_v<T, float> ? DType::kF32 : DType::kBF16;
  constexpr int64_t kPerWord = kValuesPerWord<T>;
  const auto head_in = [&](int64_t block) {
    return row_of<T>(args.blocks, block) + keys_in_block(kv_head, padded);
  };
  // Whole blocks are multiplied, and what an earlier owner left might not be finite.
  const auto clear = [&](T* head) { std::fill_n(head, 2 * kBlockTokens * padded, T{0}); };
  const std::span<const PartialBlockCopy> copies(args.copies, args.copy_count);
  for (const PartialBlockCopy& copy : copies) clear(head_in(copy.to));
  for (int64_t row = 0; row < args.k.rows; ++row) {
    if (args.rows[row].block < 0) continue;
    T* keys = head_in(args.rows[row].block);
    T* values = keys + kBlockTokens * padded;
    const int64_t token = args.rows[row].position % kBlockTokens;
    if (token == 0) clear(keys);
    const T* k = row_of<T>(args.k, row) + kv_head * args.head_dim;
    const T* v = row_of<T>(args.v, row) + kv_head * args.head_dim;
    for (int64_t first = 0; first < args.head_dim; first += kPanelColumns) {
      __builtin_prefetch(k + first + kBlockTokens * args.k.row_stride);
      __builtin_prefetch(v + first + kBlockTokens * args.v.row_stride);
      T* key = keys + index_in_panels(token, first, padded, kType);
      T* value = values + index_in_panels(first, token, kBlockTokens, kType);
      for_each_vector<kPanelColumns>(std::min(kPanelColumns, args.head_dim - first),
                                     [&](int64_t, int64_t count) {
#pragma GCC unroll 16
                                       for (int64_t at = 0; at < count; ++at) {
                                         key[index_in_panels(0, at, 0, kType)] = k[first + at];
                                         value[at * kPerWord] = v[first + at];
                                       }
                                     });
    }
  }
  for (const PartialBlockCopy& copy : copies) {
    const T* from = head_in(copy.from);
    T* to = head_in(copy.to);
    for (int64_t token = 0; token < copy.tokens; ++token) {
      for (int64_t at = 0; at < args.head_dim; ++at) {
        const int64_t key = index_in_panels(token, at, padded, kType);
        const int64_t value =
            kBlockTokens * padded + index_in_panels(at, token, kBlockTokens, kType);
        to[key] = from[key];
        to[value] = from[value];
      }
    }
  }
}

// Queries of one key head, numbered by token and then by head.
struct QueryRange {
  int64_t kv_head = 0;
  int64_t first = 0;
  int64_t count = 0;
};

// They see the same blocks up to `end_key`, and look no further.
template <class T>
class QueryRowTile {
 public:
  QueryRowTile(const PagedArgs& args, const QueryRange& range, int64_t end_key,
               ScratchCursor& scratch)
      : args_(args),
        range_(range),
        queries_(reinterpret_cast<RowTileElement<T>*>(scratch.take(range.count * padded_))),
        out_(scratch.take(range.count * padded_)) {
    std::fill_n(out_, range.count * padded_, 0.0F);
    for (int64_t i = 0; i < range.count; ++i) {
      put_in_row_tile(vector_of(args.q, i), args.head_dim, i, range.count, queries_);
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
    alignas(64) RowTileElement<T> weights[kRowTileHeight * kKeySpan];
    // The values come in while the keys are multiplied, and the next keys while the values are.
    for (int64_t key = 0; key < keys; key += kBlockTokens) {
      const T* block = keys_at(begin + key);
      multiply_panels<T>({queries_, block, padded_ * kPanelColumns, padded_, scores + key * rows,
                          false, block + kBlockTokens * padded_, kLineBytes},
                         rows, kBlockTokens / kPanelColumns);
    }
    for (int64_t i = 0; i < rows; ++i) weigh(i, begin, keys, scores, weights);
    for (int64_t key = 0; key < keys; key += kBlockTokens) {
      multiply_panels<T>({weights + key * rows, keys_at(begin + key) + kBlockTokens * padded_,
                          kBlockTokens * kPanelColumns, kBlockTokens, out_, true,
                          keys_at(std::min(begin + key + kKeySpan, end_key() - 1)), kLineBytes},
                         rows, padded_ / kPanelColumns);
    }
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

  const T* keys_at(int64_t position) const {
    return row_of<T>(args_.blocks, table_[position / kBlockTokens]) +
           keys_in_block(range_.kv_head, padded_);
  }

  void weigh(int64_t i, int64_t begin, int64_t keys, float* scores, RowTileElement<T>* weights) {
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
  RowTileElement<T>* queries_;
  float* out_;
  int64_t first_key_ = INT64_MAX;
  int64_t end_key_ = 0;
  int64_t positions_[kRowTileHeight];
  int64_t last_keys_[kRowTileHeight];
  float maxima_[kRowTileHeight];  // Of the scaled scores so far.
  Vec totals_[kRowTileHeight];
};

// Several row tiles take each span in turn, while it is in the cache.
template <class T>
class QueryRowTiles {
 public:
  QueryRowTiles(const PagedArgs& args, const QueryRange& range, int64_t end_key,
                ScratchCursor& scratch) {
    const RowTiles split(range.count);
    for (int64_t i = 0; i < split.count(); ++i) {
      const QueryRange own{range.kv_head, range.first + split.first_row(i), split.rows(i)};
      const QueryRowTile<T>& row_tile = row_tiles_[i].emplace(args, own, end_key, scratch);
      begin_ = std::min(begin_, round_down(row_tile.first_key(), kKeySpan));
      end_ = std::max(end_, row_tile.end_key());
    }
  }

  void take_over(const QueryRowTiles& other) {
    for (std::optional<QueryRowTile<T>>& row_tile : row_tiles_) {
      if (!row_tile) continue;
      QueryRowTile<T>& own = *row_tile;
      for (const std::optional<QueryRowTile<T>>& theirs : other.row_tiles_) {
        if (theirs) own.take_over(*theirs);
      }
    }
  }

  void attend(int64_t first_key) {
    for (int64_t span = std::max(begin_, first_key); span < end_; span += kKeySpan) {
      for (std::optional<QueryRowTile<T>>& row_tile : row_tiles_) {
        if (row_tile) row_tile->attend(span);
      }
    }
  }

  void finish() const {
    for (const std::optional<QueryRowTile<T>>& row_tile : row_tiles_) {
      if (row_tile) row_tile->finish();
    }
  }

 private:
  std::optional<QueryRowTile<T>> row_tiles_[kMaxTaskQueries / kRowTileHeight];
  int64_t begin_ = INT64_MAX;
  int64_t end_ = 0;
};

template <class T>
void attend_queries(const PagedArgs& args, int64_t kv_head, const QueryBundle& bundle) {
  const int64_t group = args.q.cols / args.k.cols;
  const int64_t end = bundle.first + bundle.count;
  ScratchCursor scratch;
  QueryRowTiles<T> shared(args, {kv_head, bundle.first, bundle.shared_keys > 0 ? bundle.count : 0},
                          bundle.shared_keys, scratch);
  shared.attend(0);
  for (int64_t first = bundle.first, next = 0; first < end; first = next) {
    next = std::min(end_of_run(args, first / group, ceil_div(end, group)) * group, end);
    ScratchCursor rest = scratch;
    QueryRowTiles<T> own(args, {kv_head, first, next - first}, INT64_MAX, rest);
    own.take_over(shared);
    own.attend(bundle.shared_keys);
    own.finish();
  }
}

inline void paged_store(const PagedArgs& args) {
  with_type(args.k.dtype, [&]<class T>(T) {
    parallel_for(args.k.cols / args.head_dim,
                 [&](int64_t kv_head) { store_in_blocks<T>(args, kv_head); });
  });
}

inline void paged_attention(const PagedArgs& args) {
  const int64_t kv_heads = args.k.cols / args.head_dim;
  const int64_t group = args.q.cols / args.k.cols;
  const int64_t most =
      std::min(ceil_div(args.q.rows * group * kv_heads, thread_count()), kMaxTaskQueries);
  const std::vector<QueryBundle> bundles = bundle_queries(args, most, kKeySpan);
  const int64_t count = std::ssize(bundles);
  with_type(args.q.dtype, [&]<class T>(T) {
    parallel_for(kv_heads * count, [&](int64_t task) {
      attend_queries<T>(args, task / count, bundles[task % count]);
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
