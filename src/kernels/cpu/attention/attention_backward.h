#pragma once

#include "kernels/cpu/attention/attention.h"

// The weights are recomputed from the saved logsumexp. A task is one query head over one sequence.
// It sums that head's share of the key and value gradients on its own, and a second pass adds the
// heads of a group in a fixed order.
namespace headrace::cpu::HEADRACE_ISA {

// The key gradient and then the value gradient that one head gives one token.
inline float* head_share(const AttentionArgs& args, const AttentionGradients& gradients,
                         int64_t head, int64_t token) {
  const int64_t row = head * args.k.rows + token;
  return gradients.scratch + row * 2 * round_up(args.head_dim, kAttentionPadding);
}

template <class T>
void attend_block_backward(const Head<T>& head, const AttentionGradients& gradients, int64_t query,
                           float* shares) {
  using Dot = DotFor<T>;
  using Element = Dot::Element;
  const AttentionArgs& args = head.args;
  const int64_t queries = std::min(kQueryBlock, head.length - query);
  const int64_t query_steps = ceil_div(queries, Dot::kPerWord);
  const int64_t dim = head.padded_dim;
  constexpr int64_t kRowWords = kQueryBlock / Dot::kPerWord;
  ScratchCursor scratch;
  float* q_by_dim = scratch.take(head.dim_steps * kQueryBlock);
  float* d_out_by_dim = scratch.take(head.dim_steps * kQueryBlock);
  float* q_by_query = scratch.take(kRowWords * dim);
  float* d_out_by_query = scratch.take(kRowWords * dim);
  float* scores = scratch.take(kKeyBlock * kQueryBlock);
  float* d_weights = scratch.take(kKeyBlock * kQueryBlock);
  float* weights = scratch.take(kKeyBlock * kRowWords);   // [key][step over queries]
  float* d_scores = scratch.take(kKeyBlock * kRowWords);  // Likewise.
  float* buffer = scratch.take(head.key_buffer_words());
  float* d_q = scratch.take(kQueryBlock * dim);

  const Matrix& d_out = gradients.d_out;
  head.pack_queries(args.q, query, queries, q_by_dim);
  head.pack_queries(d_out, query, queries, d_out_by_dim);
  pack_interleaved(head.query_row(args.q, query), args.q.row_stride, head.dim, queries, q_by_query,
                   dim);
  pack_interleaved(head.query_row(d_out, query), d_out.row_stride, head.dim, queries,
                   d_out_by_query, dim);
  std::fill_n(d_q, kQueryBlock * dim, 0.0F);

  alignas(64) float lse[kQueryBlock] = {};
  alignas(64) float mean_d_weight[kQueryBlock] = {};  // Weighted by the softmax: d_out . out
  for (int64_t i = 0; i < queries; ++i) {
    Vec sum(0);
    for_each_vector(head.dim, [&](int64_t at, int64_t count) {
      sum = fmadd(load(head.query_row(d_out, query + i) + at, count),
                  load(head.query_row(args.out, query + i) + at, count), sum);
    });
    mean_d_weight[i] = sum_lanes(sum);
    lse[i] = head.lse(query + i);
  }

  const Vec scale(args.scale);
  const int64_t end = head.end_key(query);
  for (int64_t key = head.first_key(query); key < end; key += kKeyBlock) {
    const int64_t keys = std::min(kKeyBlock, end - key);
    const int64_t rows = round_up(keys, kTileRows);
    head.dot_products(args.k, key, keys, q_by_dim, buffer, scores);
    head.dot_products(args.v, key, keys, d_out_by_dim, buffer, d_weights);
    head.mask(scores, key, keys, query);
    for (int64_t at = 0; at < kQueryBlock; at += kLanes) {
      const Vec offset = load(lse + at);
      const Vec mean = load(mean_d_weight + at);
      for (int64_t step = 0; step < rows / Dot::kPerWord; ++step) {
        Vec d_score[Dot::kPerWord];
        for (int64_t i = 0; i < Dot::kPerWord; ++i) {
          const int64_t index = (step * Dot::kPerWord + i) * kQueryBlock + at;
          const Vec weight = exp(at::vec::fmsub(load(scores + index), scale, offset));
          d_score[i] = weight * (load(d_weights + index) - mean);
          store(reinterpret_cast<Element*>(weights) + index, weight);
          store(reinterpret_cast<Element*>(d_scores) + index, d_score[i]);
        }
        // The same gradients as [step over keys][query], over scores that have been read.
        store(scores + step * kQueryBlock + at, Dot::join(d_score));
      }
    }
    float* share = shares + key * 2 * dim;
    multiply_block<Dot, true>({d_scores, kRowWords, 1}, q_by_query, query_steps, share, 2 * dim,
                              keys, dim);
    multiply_block<Dot, true>({weights, kRowWords, 1}, d_out_by_query, query_steps, share + dim,
                              2 * dim, keys, dim);
    head.add_weighted_rows(scores, args.k, key, keys, queries, buffer, d_q);
  }
  for (int64_t i = 0; i < queries; ++i) {
    scale_row(d_q + i * dim, args.scale, head.query_row(gradients.d_q, query + i), head.dim);
  }
}

template <class T>
void sum_head_shares(const AttentionArgs& args, const AttentionGradients& gradients,
                     int64_t token) {
  const int64_t group = args.q.cols / args.k.cols;
  const int64_t dim = args.head_dim;
  for (int64_t kv_head = 0; kv_head < args.k.cols / dim; ++kv_head) {
    for_each_vector(dim, [&](int64_t at, int64_t count) {
      Vec d_k(0);
      Vec d_v(0);
      for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        const float* share = head_share(args, gradients, head, token) + at;
        d_k = d_k + load(share);
        d_v = d_v + load(share + round_up(dim, kAttentionPadding));
      }
      store(row_of<T>(gradients.d_k, token) + kv_head * dim + at, d_k * Vec(args.scale), count);
      store(row_of<T>(gradients.d_v, token) + kv_head * dim + at, d_v, count);
    });
  }
}

inline void attention_backward(const AttentionArgs& args, const AttentionGradients& gradients) {
  const int64_t sequences = std::ssize(args.starts) - 1;
  with_type(args.q.dtype, [&]<class T>(T) {
    parallel_for(args.lse.cols * sequences, [&](int64_t task) {
      const Head<T> head(args, task % sequences, task / sequences);
      float* shares = head_share(args, gradients, head.index, head.key_start);
      std::fill_n(shares, head.key_length * 2 * head.padded_dim, 0.0F);
      for (int64_t query = 0; query < head.length; query += kQueryBlock) {
        attend_block_backward(head, gradients, query, shares);
      }
    });
    parallel_ranges(args.k.rows, rows_per_task(args.q.cols), [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) sum_head_shares<T>(args, gradients, token);
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
