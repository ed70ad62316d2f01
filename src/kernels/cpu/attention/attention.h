#pragma once

#include <cmath>
#include <limits>

#include "kernels/cpu/matmul/tile.h"
#include "kernels/cpu/scratch.h"

// Attention over packed sequences, block by block with a running softmax.
//
// Scores are held transposed, with a row per key and a lane per query. The softmax then needs no
// reduction across lanes, and keys are read in place as the left operand.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kQueryBlock = 32;
// Without a mask no scores are wasted at a diagonal, so the forward pass takes more queries for
// each time that it packs the keys. A query's bits are the same.
inline constexpr int64_t kWideBlock = 3 * kQueryBlock;
inline constexpr int64_t kKeyBlock = 128;

// Hands out the calling thread's scratch memory.
class ScratchCursor {
 public:
  float* take(int64_t words) { return std::exchange(next_, next_ + round_up(words, 16)); }

 private:
  float* next_ = thread_scratch();
};

// out[rows, cols] = left right, or += if Add. Cols are whole vectors. `left` is padded to whole
// tiles, and so must `out` be unless Add.
template <class Dot, bool Add>
[[gnu::noinline]] void multiply_block(Left left, const float* right, int64_t steps, float* out,
                                      int64_t out_stride, int64_t rows, int64_t cols) {
  const auto tile = [&]<int Vectors>(int64_t row, int64_t col) {
    float* corner = out + row * out_stride + col;
    multiply_tile<Dot, Vectors>(left.from_row(row), right + col, cols, steps,
                                [&](int r, int v, Vec sum) {
                                  float* to = corner + r * out_stride + v * kLanes;
                                  if (!Add || row + r < rows) store(to, Add ? sum + load(to) : sum);
                                });
  };
  for (int64_t row = 0; row < rows; row += kTileRows) {
    int64_t col = 0;
    // A tile of one vector has too few sums to hide their latency, so four are taken as two twos.
    for (; cols - col >= 3 * kLanes && cols - col != 4 * kLanes; col += 3 * kLanes) {
      tile.template operator()<3>(row, col);
    }
    for (; col + 2 * kLanes <= cols; col += 2 * kLanes) tile.template operator()<2>(row, col);
    if (col < cols) tile.template operator()<1>(row, col);
  }
}

// One query head over one sequence: what the forward and backward passes share.
template <class T>
struct Head {
  using Dot = DotFor<T>;

  Head(const AttentionArgs& arguments, int64_t sequence, int64_t head)
      : args(arguments),
        start(args.starts[sequence]),
        length(args.starts[sequence + 1] - start),
        key_start(args.key_starts[sequence]),
        key_length(args.key_starts[sequence + 1] - key_start),
        index(head),
        kv_index(head / (args.q.cols / args.k.cols)),
        dim(args.head_dim),
        padded_dim(round_up(dim, kAttentionPadding)),
        dim_steps(ceil_div(dim, Dot::kPerWord)) {}

  T* query_row(const Matrix& matrix, int64_t token) const {
    return row_of<T>(matrix, start + token) + index * dim;
  }
  T* key_row(const Matrix& matrix, int64_t token) const {
    return row_of<T>(matrix, key_start + token) + kv_index * dim;
  }
  float& lse(int64_t token) const { return row_of<float>(args.lse, start + token)[index]; }

  // The first key that the block of queries from `query` sees, rounded down to a whole tile.
  int64_t first_key(int64_t query) const {
    if (args.window == 0) return 0;
    return round_down(std::max<int64_t>(query - args.window + 1, 0), kAttentionPadding);
  }

  // One past the last key that it sees.
  int64_t end_key(int64_t query) const {
    if (!args.is_causal) return key_length;
    const int64_t last = std::min(query + block, length) - 1;
    return (args.last_keys != nullptr ? args.last_keys[start + last] : last) + 1;
  }

  // The first of its lanes that has come far enough to see this key.
  int64_t first_lane(int64_t key, int64_t query) const {
    if (!args.is_causal) return key < key_length ? 0 : block;
    if (args.last_keys == nullptr) return key - query;
    const int64_t* own = args.last_keys + start + query;
    return std::lower_bound(own, own + std::min(block, length - query), key) - own;
  }

  // A block of queries as the right operand, to[step][block].
  void pack_queries(const Matrix& matrix, int64_t query, int64_t queries, float* to) const {
    if (queries < block) std::fill_n(to, dim_steps * block, 0.0F);
    pack_transposed(query_row(matrix, query), matrix.row_stride, queries, dim, to, block);
  }

  // out[key][query] = the dot products of `keys` rows of `matrix` with packed queries.
  void dot_products(const Matrix& matrix, int64_t key, int64_t keys, const float* queries,
                    float* buffer, float* out) const {
    const Left left = left_from_rows(key_row(matrix, key), matrix.row_stride, keys, dim, buffer);
    multiply_block<Dot, false>(left, queries, dim_steps, out, block, keys, block);
  }

  // Sets to minus infinity the scores that a query must not see. Those of padding are among them.
  void mask(float* scores, int64_t key, int64_t keys, int64_t query) const {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    const int64_t rows = round_up(keys, kTileRows);
    if (args.window == 0 && first_lane(key + rows - 1, query) <= 0) return;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t first_seeing = first_lane(key + row, query);
      const int64_t last_seeing = args.window == 0 ? block : key + row - query + args.window - 1;
      if (first_seeing <= 0 && last_seeing >= block - 1) continue;
      const Vec low(static_cast<float>(first_seeing));
      const Vec high(static_cast<float>(last_seeing));
      for (int64_t at = 0; at < block; at += kLanes) {
        const Vec lane = Vec::arange(static_cast<float>(at), 1.0F);
        float* values = scores + row * block + at;
        store(values, Vec::blendv(load(values), Vec(kHidden), (lane < low) | (lane > high)));
      }
    }
  }

  // out[query][dim] += the rows of `matrix`, weighted by weights[step over keys][query].
  void add_weighted_rows(const float* weights, const Matrix& matrix, int64_t key, int64_t keys,
                         int64_t queries, float* buffer, float* out) const {
    pack_interleaved(key_row(matrix, key), matrix.row_stride, dim, keys, buffer, padded_dim);
    multiply_block<Dot, true>({weights, 1, block}, buffer, ceil_div(keys, Dot::kPerWord), out,
                              padded_dim, queries, padded_dim);
  }

  // Room for a packed block of keys in either form.
  int64_t key_buffer_words() const { return kKeyBlock * (padded_dim + 48); }

  const AttentionArgs& args;
  int64_t start, length, key_start, key_length, index, kv_index, dim, padded_dim, dim_steps;
  int64_t block = kQueryBlock;  // The lanes of a block of queries.
};

template <class T>
void scale_row(const float* from, float factor, T* to, int64_t size) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    store(to + at, load(from + at) * Vec(factor), count);
  });
}

template <class T>
void attend_block(const Head<T>& head, int64_t query) {
  using Dot = DotFor<T>;
  const AttentionArgs& args = head.args;
  const int64_t block = head.block;
  const int64_t queries = std::min(block, head.length - query);
  ScratchCursor scratch;
  float* packed_q = scratch.take(head.dim_steps * block);
  float* scores = scratch.take(kKeyBlock * block);
  float* buffer = scratch.take(head.key_buffer_words());
  float* out = scratch.take(block * head.padded_dim);
  alignas(64) float maxima[kWideBlock];  // Of the scaled scores so far.
  alignas(64) float totals[kWideBlock] = {};
  alignas(64) float rescale[kWideBlock];
  std::fill_n(maxima, block, std::numeric_limits<float>::lowest());
  std::fill_n(out, block * head.padded_dim, 0.0F);
  head.pack_queries(args.q, query, queries, packed_q);

  const Vec scale(args.scale);
  const int64_t end = head.end_key(query);
  for (int64_t key = head.first_key(query); key < end; key += kKeyBlock) {
    const int64_t keys = std::min(kKeyBlock, end - key);
    const int64_t rows = round_up(keys, kTileRows);
    head.dot_products(args.k, key, keys, packed_q, buffer, scores);
    head.mask(scores, key, keys, query);
    for (int64_t at = 0; at < block; at += kLanes) {
      float* column = scores + at;
      Vec even = load(column);
      Vec odd = load(column + block);
      for (int64_t row = 2; row < rows; row += 2) {
        even = larger(even, load(column + row * block));
        odd = larger(odd, load(column + (row + 1) * block));
      }
      const Vec maximum = larger(larger(even, odd) * scale, load(maxima + at));
      const Vec factor = exp(load(maxima + at) - maximum);
      Vec total = load(totals + at) * factor;
      // The weights overwrite scores that have been read.
      for (int64_t step = 0; step < rows / Dot::kPerWord; ++step) {
        Vec weights[Dot::kPerWord];
        for (int64_t i = 0; i < Dot::kPerWord; ++i) {
          weights[i] = exp(
              at::vec::fmsub(load(column + (step * Dot::kPerWord + i) * block), scale, maximum));
          total = total + weights[i];
        }
        store(column + step * block, Dot::join(weights));
      }
      store(maxima + at, maximum);
      store(totals + at, total);
      store(rescale + at, factor);
    }
    for (int64_t i = 0; i < queries && key > head.first_key(query); ++i) {
      float* row = out + i * head.padded_dim;
      scale_row(row, rescale[i], row, head.padded_dim);
    }
    head.add_weighted_rows(scores, args.v, key, keys, queries, buffer, out);
  }
  for (int64_t i = 0; i < queries; ++i) {
    scale_row(out + i * head.padded_dim, end > 0 ? 1 / totals[i] : 0,
              head.query_row(args.out, query + i), head.dim);
    head.lse(query + i) = maxima[i] + std::log(totals[i]);
  }
}

inline void attention(const AttentionArgs& args) {
  // A task is a run of tokens under one head. It takes the query blocks that start within it.
  const int64_t most = args.is_causal ? kQueryBlock : kWideBlock;
  const int64_t runs = ceil_div(args.q.rows, most);
  with_type(args.q.dtype, [&]<class T>(T) {
    parallel_for(args.lse.cols * runs, [&](int64_t task) {
      const int64_t begin = task % runs * most;
      const int64_t end = std::min(begin + most, args.q.rows);
      int64_t sequence = std::ranges::upper_bound(args.starts, begin) - args.starts.begin() - 1;
      for (; args.starts[sequence] < end; ++sequence) {
        Head<T> head(args, sequence, task / runs);
        const int64_t query = round_up(std::max<int64_t>(begin - head.start, 0), most);
        head.block = std::min(most, round_up(head.length - query, kQueryBlock));
        if (query < head.length && head.start + query < end) attend_block(head, query);
      }
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
