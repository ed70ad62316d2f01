#pragma once

#include "kernels/cuda/access.h"

// The fused edge traversal. A warp takes one group: its lanes share out the edges for the scores,
// and the columns for the sums.
namespace headrace::cuda {

__device__ __forceinline__ float dot_of_head(const float* a, const float* b, int64_t head,
                                             int64_t width) {
  float sum = 0;
  for (int64_t at = 0; at < width; at += kRun) {
    const Run left = load_raw(a + head * width + at, run_length(at, width));
    const Run right = load_raw(b + head * width + at, run_length(at, width));
    HEADRACE_EACH_OF_RUN(i) sum += left[i] * right[i];
  }
  return sum;
}

// Before the activation.
__device__ __forceinline__ float score_of(const TraversalArgs& args, int64_t edge, int64_t head) {
  const float terms = args.terms_of(edge, head);
  if (args.keys.data == nullptr) return terms;
  return terms + dot_of_head(args.keys.of(edge), args.queries.of(edge), head, args.key_width);
}

__device__ __forceinline__ void softmax_of_group(const TraversalArgs& args, int64_t begin,
                                                 int64_t end) {
  for (int64_t head = 0; head < args.heads; ++head) {
    float* weights = args.weights + head;
    float largest = -INFINITY;
    for (int64_t edge = begin + this_lane(); edge < end; edge += kLanes) {
      const float score = score_of(args, edge, head);
      weights[edge * args.heads] = fmaxf(score, score * args.slope);
      largest = fmaxf(largest, weights[edge * args.heads]);
    }
    largest = across_warp(largest, Largest());
    float sum = 0;
    for (int64_t edge = begin + this_lane(); edge < end; edge += kLanes) {
      weights[edge * args.heads] = expf(weights[edge * args.heads] - largest);
      sum += weights[edge * args.heads];
    }
    sum = across_warp(sum, Sum());
    for (int64_t edge = begin + this_lane(); edge < end; edge += kLanes) {
      weights[edge * args.heads] /= sum;
    }
  }
  __syncwarp();
}

__global__ void __launch_bounds__(kThreads) traversal_kernel(TraversalArgs args) {
  const int64_t group = this_thread() / kLanes;
  if (group >= args.groups) return;
  int64_t begin = args.starts[group];
  const int64_t end = args.starts[group + 1];
  if (begin == end && args.sums.rows != nullptr) return;
  if (begin < end && args.has_scores()) softmax_of_group(args, begin, end);
  do {
    const int64_t stop = args.end_of_sum(begin, end);
    float* out = args.sum_of(group, begin);
    for (int64_t col = this_lane(); col < args.heads * args.value_width; col += kLanes) {
      const int64_t head = col / args.value_width;
      float sum = args.adds ? out[col] : 0;
      for (int64_t place = begin; place < stop; ++place) {
        const int64_t edge = args.edge_at(place);
        const float weight = args.weights != nullptr ? args.weights[edge * args.heads + head] : 1;
        sum += weight * args.values.of(edge)[col];
      }
      out[col] = sum;
    }
    begin = stop;
  } while (begin < end);
}

__global__ void __launch_bounds__(kThreads)
    score_gradient_kernel(TraversalArgs args, float* d_scores) {
  const int64_t group = this_thread() / kLanes;
  if (group >= args.groups) return;
  const int64_t begin = args.starts[group] + int64_t{this_lane()};
  const int64_t end = args.starts[group + 1];
  for (int64_t head = 0; head < args.heads; ++head) {
    float mean = 0;
    for (int64_t edge = begin; edge < end; edge += kLanes) {
      const int64_t at = edge * args.heads + head;
      d_scores[at] =
          dot_of_head(args.sum_of(group, edge), args.values.of(edge), head, args.value_width);
      mean += args.weights[at] * d_scores[at];
    }
    mean = across_warp(mean, Sum());
    for (int64_t edge = begin; edge < end; edge += kLanes) {
      const int64_t at = edge * args.heads + head;
      const float slope = args.slope == 1 || score_of(args, edge, head) > 0 ? 1 : args.slope;
      d_scores[at] = args.weights[at] * (d_scores[at] - mean) * slope;
    }
  }
}

inline void traverse(const TraversalArgs& args) {
  launch(traversal_kernel, groups_of(args.groups, kWarps), args);
}

inline void score_gradient(const TraversalArgs& args, float* d_scores) {
  launch(score_gradient_kernel, groups_of(args.groups, kWarps), args, d_scores);
}

}  // namespace headrace::cuda
