#pragma once

#include "kernels/cpu/matmul/panel_tile.h"

// How paged attention stores and multiplies one key head of the cache's blocks. Queries, scores,
// weights and results are row tiles.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kSpanBlocks = 4;
inline constexpr int64_t kKeySpan = kSpanBlocks * kBlockTokens;

// The head in each block of a span, and in those of the next, which are fetched meanwhile.
struct KeySpan {
  int64_t count = 0;
  const uint8_t* heads[kSpanBlocks];
  const uint8_t* next[kSpanBlocks];
};

// Keys and values in the queries' type.
template <class T>
class PlainHead {
 public:
  using Value = T;
  using Weight = RowTileElement<T>;

  PlainHead(const PagedArgs& args, int64_t kv_head) : args_(args), kv_head_(kv_head) {}

  int64_t bytes() const { return keys_in_block(1, padded_) * sizeof(T); }
  uint8_t* in(int64_t block) const {
    return reinterpret_cast<uint8_t*>(row_of<T>(args_.blocks, block)) + kv_head_ * bytes();
  }

  void store(const T* k, const T* v, int64_t block, int64_t token) const {
    constexpr DType kType = std::is_same_v<T, float> ? DType::kF32 : DType::kBF16;
    T* keys = reinterpret_cast<T*>(in(block));
    T* values = keys + kBlockTokens * padded_;
    for (int64_t first = 0; first < args_.head_dim; first += kPanelColumns) {
      __builtin_prefetch(k + first + kBlockTokens * args_.k.row_stride);
      __builtin_prefetch(v + first + kBlockTokens * args_.v.row_stride);
      T* key = keys + index_in_panels(token, first, padded_, kType);
      T* value = values + index_in_panels(first, token, kBlockTokens, kType);
      for_each_vector<kPanelColumns>(std::min(kPanelColumns, args_.head_dim - first),
                                     [&](int64_t, int64_t count) {
#pragma GCC unroll 16
                                       for (int64_t at = 0; at < count; ++at) {
                                         key[index_in_panels(0, at, 0, kType)] = k[first + at];
                                         value[at * kValuesPerWord<T>] = v[first + at];
                                       }
                                     });
    }
  }

  // `queries` has a word for each padded dimension of each row.
  void put_query(const T* query, int64_t row, int64_t rows, float* queries) const {
    put_in_row_tile(query, args_.head_dim, row, rows, reinterpret_cast<Weight*>(queries));
  }

  // The values come in while the keys are multiplied, and the next keys while the values are.
  void score(const KeySpan& span, const float* queries, int64_t rows, float* scores) const {
    for (int64_t i = 0; i < span.count; ++i) {
      const T* keys = reinterpret_cast<const T*>(span.heads[i]);
      multiply_panels<T>(
          {reinterpret_cast<const Weight*>(queries), keys, padded_ * kPanelColumns, padded_,
           scores + i * kBlockTokens * rows, false, keys + kBlockTokens * padded_, kLineBytes},
          rows, kBlockTokens / kPanelColumns);
    }
  }

  void add_values(const KeySpan& span, const Weight* weights, int64_t rows, float* out) const {
    for (int64_t i = 0; i < span.count; ++i) {
      multiply_panels<T>({weights + i * kBlockTokens * rows,
                          reinterpret_cast<const T*>(span.heads[i]) + kBlockTokens * padded_,
                          kBlockTokens * kPanelColumns, kBlockTokens, out, true,
                          reinterpret_cast<const T*>(span.next[i]), kLineBytes},
                         rows, padded_ / kPanelColumns);
    }
  }

 private:
  const PagedArgs& args_;
  int64_t kv_head_;
  int64_t padded_ = padded_for_panels(args_.head_dim);
};

}  // namespace headrace::cpu::HEADRACE_ISA
