#pragma once

#include "kernels/cuda/access.h"

// Attention of single tokens over the KV cache. A thread block takes one token, up to kWarps heads
// that share a key head, and every `splits`-th span of kThreads keys, so that a few long sequences
// still fill the card. A second kernel merges the splits.
namespace headrace::cuda {

static_assert(kBlockTokens == kLanes && kGpuPagedHeadDim <= kThreads);

// The keys of one head in a block, or its values.
struct CachedVectors {
  const PagedArgs& args;
  int64_t block;
  int64_t kv_head;
  bool of_values;

  // With the next along the sum: of a key the next dimension, and of a value the next token.
  __device__ __forceinline__ void load_two(int64_t token, int64_t at, float (&two)[2]) const {
    if (args.is_int8) {
      const uint32_t codes = *reinterpret_cast<const uint16_t*>(code_of(token, at));
      HEADRACE_EACH_OF(i, 2) {
        two[i] = (static_cast<float>((codes >> (8 * i)) & 0xff) - 128) *
                 from_bf16(*scale_of(token + (of_values ? i : 0)));
      }
    } else if (args.blocks.dtype == DType::kF32) {
      two[0] = *address_of<float>(args.blocks, place_of(token, at));
      two[1] = *address_of<float>(args.blocks, place_of(token, at) + kPanelColumns);
    } else {
      const uint32_t word = *address_of<uint32_t>(args.blocks, place_of(token, at));
      two[0] = from_bf16(word);
      two[1] = from_bf16(word >> 16);
    }
  }

  // One padded dimension of the vector that starts at `from`.
  __device__ __forceinline__ void put(const Matrix& rows, Place from, int64_t token,
                                      int64_t at) const {
    const Run value = load(rows, from + at, at < args.head_dim ? 1 : 0);
    if (!args.is_int8) {
      store(args.blocks, place_of(token, at), value, 1);
      return;
    }
    float largest = 0;
    for (int64_t i = 0; i < args.head_dim; ++i) {
      const float size = fabsf(load(rows, from + i, 1)[0]);
      if (__float_as_uint(size) > __float_as_uint(largest)) largest = size;  // So a NaN wins.
    }
    const uint16_t bits = to_bf16(largest / 127);
    const float share = from_bf16(bits) > 0 ? value[0] / from_bf16(bits) : 0;
    *code_of(token, at) = static_cast<uint8_t>(rintf(fminf(fmaxf(share, -127), 127)) + 128);
    if (at == 0) *scale_of(token) = bits;
  }

  __device__ __forceinline__ void copy_from(int64_t lender, int64_t token, int64_t at) const {
    const CachedVectors other{args, lender, kv_head, of_values};
    if (!args.is_int8) {
      store(args.blocks, place_of(token, at), load(args.blocks, other.place_of(token, at), 1), 1);
      return;
    }
    *code_of(token, at) = *other.code_of(token, at);
    if (at == 0) *scale_of(token) = *other.scale_of(token);
  }

 private:
  __device__ __forceinline__ int64_t padded() const { return padded_for_panels(args.head_dim); }

  __device__ __forceinline__ Place place_of(int64_t token, int64_t at) const {
    const DType dtype = args.blocks.dtype;
    return {block, of_values ? values_in_block(kv_head, padded()) +
                                   index_in_panels(at, token, kBlockTokens, dtype)
                             : keys_in_block(kv_head, padded()) +
                                   index_in_panels(token, at, padded(), dtype)};
  }

  __device__ __forceinline__ uint8_t* bytes() const {
    return address_of<uint8_t>(args.blocks, {block, 0}) + kv_head * ByteHead{padded()}.bytes();
  }
  __device__ __forceinline__ uint8_t* code_of(int64_t token, int64_t at) const {
    const ByteHead head{padded()};
    return bytes() + (of_values ? head.value(token, at) : head.key(token, at));
  }
  __device__ __forceinline__ uint16_t* scale_of(int64_t token) const {
    const ByteHead head{padded()};
    return reinterpret_cast<uint16_t*>(
        bytes() + (of_values ? head.value_scale(token) : head.key_scale(token)));
  }
};

// A thread for each padded dimension of each key head of each token.
__global__ void __launch_bounds__(kThreads) paged_store_kernel(PagedArgs args) {
  const int64_t padded = padded_for_panels(args.head_dim);
  const int64_t kv_heads = args.k.cols / args.head_dim;
  const int64_t at = this_thread() % padded;
  const int64_t kv_head = this_thread() / padded % kv_heads;
  const int64_t row = this_thread() / padded / kv_heads;
  if (row >= args.k.rows || args.rows[row].block < 0) return;
  const int64_t block = args.rows[row].block;
  const int64_t token = args.rows[row].position % kBlockTokens;
  const Place from{row, kv_head * args.head_dim};
  CachedVectors{args, block, kv_head, false}.put(args.k, from, token, at);
  CachedVectors{args, block, kv_head, true}.put(args.v, from, token, at);
}

// A thread for each token of each padded dimension of each key head. It has that place in every
// block to itself, so the partial-block copies keep their order.
__global__ void __launch_bounds__(kThreads) paged_lend_kernel(PagedArgs args) {
  const int64_t padded = padded_for_panels(args.head_dim);
  const int64_t token = this_thread() % kBlockTokens;
  const int64_t at = this_thread() / kBlockTokens % padded;
  const int64_t kv_head = this_thread() / kBlockTokens / padded;
  if (kv_head >= args.k.cols / args.head_dim) return;
  for (const PartialBlockCopy* copy = args.copies; copy < args.copies + args.copy_count; ++copy) {
    if (token >= copy->tokens) continue;
    CachedVectors{args, copy->to, kv_head, false}.copy_from(copy->from, token, at);
    CachedVectors{args, copy->to, kv_head, true}.copy_from(copy->from, token, at);
  }
}

// What one thread block works on.
struct KeyShare {
  int64_t row = 0;
  int64_t kv_head = 0;
  int64_t first_head = 0;
  int64_t heads = 0;
  int64_t split = 0;
  int64_t first_key = 0;
  int64_t end_key = 0;
  const int32_t* table = nullptr;

  __device__ bool sees(int64_t key) const { return key >= first_key && key < end_key; }
};

HEADRACE_ANYWHERE int64_t head_bundles(const PagedArgs& args) {
  return groups_of(args.q.cols / args.k.cols, kWarps);
}

__device__ __forceinline__ KeyShare key_share_of(const PagedArgs& args, int64_t block) {
  const int64_t group = args.q.cols / args.k.cols;
  const int64_t kv_heads = args.k.cols / args.head_dim;
  const int64_t bundle = block / args.splits;
  const int64_t in_group = bundle % head_bundles(args) * kWarps;
  const int64_t kv_head = bundle / head_bundles(args) % kv_heads;
  const int64_t row = bundle / head_bundles(args) / kv_heads;
  const int64_t end = args.rows[row].position + 1;
  return {row,
          kv_head,
          kv_head * group + in_group,
          group - in_group < kWarps ? group - in_group : kWarps,
          block % args.splits,
          args.window > 0 && end > args.window ? end - args.window : 0,
          end + (args.looks_ahead ? args.rows[row].ahead : 0),
          args.tables + args.rows[row].table};
}

// A head's weighted values for one split, and after them the largest score and the weights' sum.
HEADRACE_ANYWHERE float* partial_of(const PagedArgs& args, int64_t row, int64_t head,
                                    int64_t split) {
  return args.partials +
         ((row * (args.q.cols / args.head_dim) + head) * args.splits + split) * (args.head_dim + 2);
}

using HeadRows = float[kWarps][kThreads];

// A thread takes a key.
__device__ __forceinline__ void score_span(const PagedArgs& args, const KeyShare& share,
                                           int64_t span, const HeadRows& queries,
                                           HeadRows& scores) {
  const int64_t padded = padded_for_panels(args.head_dim);
  const int64_t key = span + threadIdx.x;
  float sums[kWarps] = {};
  if (share.sees(key)) {
    const CachedVectors keys{args, share.table[key / kBlockTokens], share.kv_head, false};
    for (int64_t first = 0; first < padded; first += kPanelColumns) {
      HEADRACE_EACH_OF(step, kPanelColumns / 2) {
        const int64_t at = first + 2 * int64_t{step};
        float two[2];
        keys.load_two(this_lane(), at, two);
        HEADRACE_EACH_OF(h, kWarps)
        sums[h] += queries[h][at] * two[0] + queries[h][at + 1] * two[1];
      }
    }
  }
  HEADRACE_EACH_OF(h, kWarps) {
    scores[h][threadIdx.x] = share.sees(key) ? sums[h] * args.scale : -INFINITY;
  }
}

// A thread takes a dimension of some of the span's blocks. What a query does not see may be
// anything, so it is left out and not multiplied by zero.
__device__ __forceinline__ void add_values(const PagedArgs& args, const KeyShare& share,
                                           int64_t span, const HeadRows& weights,
                                           float (&sums)[kWarps]) {
  const int64_t padded = padded_for_panels(args.head_dim);
  const int64_t teams = kThreads / padded;
  if (threadIdx.x >= teams * padded) return;
  for (int64_t first = threadIdx.x / padded * kBlockTokens;
       first < kThreads && span + first < share.end_key; first += teams * kBlockTokens) {
    if (span + first + kBlockTokens <= share.first_key) continue;  // It may have been freed.
    const CachedVectors values{args, share.table[(span + first) / kBlockTokens], share.kv_head,
                               true};
    HEADRACE_EACH_OF(step, kBlockTokens / 2) {
      const int64_t key = first + 2 * int64_t{step};
      float two[2];
      values.load_two(key - first, threadIdx.x % padded, two);
      HEADRACE_EACH_OF(i, 2) two[i] = share.sees(span + key + i) ? two[i] : 0;
      HEADRACE_EACH_OF(h, kWarps)
      sums[h] += weights[h][key] * two[0] + weights[h][key + 1] * two[1];
    }
  }
}

__global__ void __launch_bounds__(kThreads) paged_attention_kernel(PagedArgs args) {
  __shared__ HeadRows queries;
  __shared__ HeadRows scores;
  __shared__ float factors[kWarps];
  const KeyShare share = key_share_of(args, blockIdx.x);
  HEADRACE_EACH_OF(h, kWarps) {
    const Place place{share.row, (share.first_head + h) * args.head_dim + threadIdx.x};
    queries[h][threadIdx.x] =
        load(args.q, place, h < share.heads && int64_t{threadIdx.x} < args.head_dim ? 1 : 0)[0];
  }
  __syncthreads();
  // Each warp keeps the running softmax of one head.
  float largest = -FLT_MAX;
  float total = 0;
  float sums[kWarps] = {};
  for (int64_t span = (share.first_key / kThreads + share.split) * kThreads; span < share.end_key;
       span += args.splits * kThreads) {
    score_span(args, share, span, queries, scores);
    __syncthreads();
    float* own = scores[this_warp()];
    float next = largest;
    for (int key = this_lane(); key < kThreads; key += kLanes) next = fmaxf(next, own[key]);
    next = across_warp(next, Largest());
    const float factor = expf(largest - next);
    largest = next;
    total *= factor;
    for (int key = this_lane(); key < kThreads; key += kLanes) {
      own[key] = expf(own[key] - largest);
      total += own[key];
    }
    if (this_lane() == 0) factors[this_warp()] = factor;
    __syncthreads();
    HEADRACE_EACH_OF(h, kWarps) sums[h] *= factors[h];
    add_values(args, share, span, scores, sums);
    __syncthreads();
  }
  HEADRACE_EACH_OF(h, kWarps) scores[h][threadIdx.x] = sums[h];
  __syncthreads();
  total = across_warp(total, Sum());
  if (this_warp() >= share.heads) return;
  const int64_t padded = padded_for_panels(args.head_dim);
  float* partial = partial_of(args, share.row, share.first_head + this_warp(), share.split);
  for (int64_t at = this_lane(); at < args.head_dim; at += kLanes) {
    float sum = 0;
    for (int64_t team = 0; team < kThreads / padded; ++team) {
      sum += scores[this_warp()][team * padded + at];
    }
    partial[at] = sum;
  }
  if (this_lane() < 2) partial[args.head_dim + this_lane()] = this_lane() == 0 ? largest : total;
}

// A thread for each value of the result.
__global__ void __launch_bounds__(kThreads) paged_merge_kernel(PagedArgs args) {
  const Place place{this_thread() / args.q.cols, this_thread() % args.q.cols};
  if (place.row >= args.q.rows) return;
  const int64_t dim = args.head_dim;
  const float* first = partial_of(args, place.row, place.col / dim, 0);
  const float* end = first + args.splits * (dim + 2);
  float largest = -FLT_MAX;
  for (const float* part = first; part < end; part += dim + 2) largest = fmaxf(largest, part[dim]);
  float sum = 0;
  float total = 0;
  for (const float* part = first; part < end; part += dim + 2) {
    const float factor = expf(part[dim] - largest);
    sum += factor * part[place.col % dim];
    total += factor * part[dim + 1];
  }
  store(args.out, place, {{sum / total}}, 1);
  if (args.lse.data != nullptr && place.col % dim == 0) {
    *address_of<float>(args.lse, {place.row, place.col / dim}) = largest + logf(total);
  }
}

inline void paged_store(const PagedArgs& args) {
  const int64_t heads = args.k.rows * (args.k.cols / args.head_dim);
  launch(paged_store_kernel, groups_of(heads * padded_for_panels(args.head_dim), kThreads), args);
  if (args.copy_count == 0) return;
  const int64_t places =
      args.k.cols / args.head_dim * padded_for_panels(args.head_dim) * kBlockTokens;
  launch(paged_lend_kernel, groups_of(places, kThreads), args);
}

inline void paged_attention(const PagedArgs& args) {
  const int64_t bundles = args.q.rows * (args.k.cols / args.head_dim) * head_bundles(args);
  launch(paged_attention_kernel, bundles * args.splits, args);
  launch(paged_merge_kernel, groups_of(args.q.rows * args.q.cols, kThreads), args);
}

}  // namespace headrace::cuda
