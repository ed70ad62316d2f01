#pragma once

#include <ranges>

#include "kernels/cpu/elementwise/rows.h"

// The fused edge traversal. A task takes whole groups with about kTaskEdges edges between them, so
// their scores stay in its cache from the softmax to the sum.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kEdgesAhead = 10;

// Calls body(first group, end group).
template <class Body>
void for_groups_of_edges(const TraversalArgs& args, const Body& body) {
  constexpr int64_t kTaskEdges = 1024;
  // A group counts as one edge more, so that empty ones are shared out too.
  const auto group_at = [&](int64_t work) {
    const auto groups = std::views::iota(0, static_cast<int32_t>(args.groups));
    const auto is_before = [&](int64_t group) { return args.starts[group] + group < work; };
    return std::ranges::partition_point(groups, is_before) - groups.begin();
  };
  parallel_ranges(args.starts[args.groups] + args.groups, kTaskEdges,
                  [&](int64_t begin, int64_t end) { body(group_at(begin), group_at(end)); });
}

HEADRACE_INLINE void prefetch_ahead(const TraversalArgs& args, const IndexedRows& rows,
                                    int64_t place, int64_t width) {
  if (place + kEdgesAhead >= args.starts[args.groups]) return;
  prefetch_row(rows.of(args.edge_at(place + kEdgesAhead)), width * 4);
}

HEADRACE_INLINE float dot_of_head(const float* a, const float* b, int64_t head, int64_t width) {
  Vec sum(0);
  for_each_vector(width, [&](int64_t at, int64_t count) {
    sum = fmadd(load(a + head * width + at, count), load(b + head * width + at, count), sum);
  });
  return sum_lanes(sum);
}

// Before the activation.
HEADRACE_INLINE float score_of(const TraversalArgs& args, int64_t edge, int64_t head) {
  const float terms = args.terms_of(edge, head);
  if (args.keys.data == nullptr) return terms;
  return terms + dot_of_head(args.keys.of(edge), args.queries.of(edge), head, args.key_width);
}

inline void softmax_of_groups(const TraversalArgs& args, int64_t first, int64_t end) {
  const int64_t heads = args.heads;
  const auto for_each_head = [&](const auto& body) {
    for (int64_t group = first; group < end; ++group) {
      float* weights = args.weights + args.starts[group] * heads;
      const int64_t count = (args.starts[group + 1] - args.starts[group]) * heads;
      for (int64_t head = 0; head < heads; ++head) body(weights + head, count);
    }
  };
  for (int64_t edge = args.starts[first]; edge < args.starts[end]; ++edge) {
    if (args.keys.data != nullptr) prefetch_ahead(args, args.keys, edge, heads * args.key_width);
    for (int64_t head = 0; head < heads; ++head) {
      const float score = score_of(args, edge, head);
      args.weights[edge * heads + head] = std::max(score, score * args.slope);
    }
  }
  for_each_head([=](float* scores, int64_t count) {
    float largest = -INFINITY;
    for (int64_t at = 0; at < count; at += heads) largest = std::max(largest, scores[at]);
    for (int64_t at = 0; at < count; at += heads) scores[at] -= largest;
  });
  float* all = args.weights + args.starts[first] * heads;
  for_each_vector((args.starts[end] - args.starts[first]) * heads, [=](int64_t at, int64_t count) {
    store(all + at, exp(load(all + at, count)), count);
  });
  for_each_head([=](float* weights, int64_t count) {
    float sum = 0;
    for (int64_t at = 0; at < count; at += heads) sum += weights[at];
    const float share = 1 / sum;
    for (int64_t at = 0; at < count; at += heads) weights[at] *= share;
  });
}

// Up to a vector of columns, of one head.
struct ColumnSpan {
  int64_t head = 0;
  int64_t col = 0;
  int64_t count = 0;
};

inline constexpr int kSpansAtOnce = 4;

template <int Spans, bool Whole>
[[gnu::noinline]] void sum_columns(const TraversalArgs args, int64_t first, int64_t end,
                                   std::array<ColumnSpan, kSpansAtOnce> spans) {
  IndexedRows ahead = args.values;
  ahead.data += spans[0].col;
  const auto sum_edges = [&](int64_t begin, int64_t stop, float* out) {
    Vec sums[Spans];
#pragma GCC unroll 4
    for (int s = 0; s < Spans; ++s) {
      sums[s] = args.adds ? load(out + spans[s].col, Whole ? kLanes : spans[s].count) : Vec(0);
    }
    for (int64_t place = begin; place < stop; ++place) {
      prefetch_ahead(args, ahead, place, Spans * kLanes);
      const int64_t edge = args.edge_at(place);
      const float* row = args.values.of(edge);
#pragma GCC unroll 4
      for (int s = 0; s < Spans; ++s) {
        const Vec weight(args.weights != nullptr ? args.weights[edge * args.heads + spans[s].head]
                                                 : 1);
        sums[s] = fmadd(load(row + spans[s].col, Whole ? kLanes : spans[s].count), weight, sums[s]);
      }
    }
#pragma GCC unroll 4
    for (int s = 0; s < Spans; ++s) {
      store(out + spans[s].col, sums[s], Whole ? kLanes : spans[s].count);
    }
  };
  for (int64_t group = first; group < end; ++group) {
    int64_t place = args.starts[group];
    const int64_t stop = args.starts[group + 1];
    if (place == stop && args.sums.rows != nullptr) continue;
    do {
      const int64_t next = args.end_of_sum(place, stop);
      sum_edges(place, next, args.sum_of(group, place));
      place = next;
    } while (place < stop);
  }
}

inline void sum_groups(const TraversalArgs& args, int64_t first, int64_t end) {
  const int64_t per_head = ceil_div(args.value_width, kLanes);
  const int64_t total = per_head * args.heads;
  const bool whole = args.value_width % kLanes == 0;
  for (int64_t done = 0; done < total;) {
    std::array<ColumnSpan, kSpansAtOnce> spans;
    const int64_t count = total - done >= kSpansAtOnce ? kSpansAtOnce : 1;
    for (int64_t s = 0; s < count; ++s, ++done) {
      const int64_t within = done % per_head * kLanes;
      spans[s] = {done / per_head, done / per_head * args.value_width + within,
                  std::min(kLanes, args.value_width - within)};
    }
    static constexpr std::array kByShape = {sum_columns<1, false>, sum_columns<1, true>,
                                            sum_columns<kSpansAtOnce, false>,
                                            sum_columns<kSpansAtOnce, true>};
    kByShape[(count > 1 ? 2 : 0) + (whole ? 1 : 0)](args, first, end, spans);
  }
}

inline void traverse(const TraversalArgs& args) {
  for_groups_of_edges(args, [&](int64_t first, int64_t end) {
    if (args.has_scores()) softmax_of_groups(args, first, end);
    sum_groups(args, first, end);
  });
}

inline void score_gradient(const TraversalArgs& args, float* d_scores) {
  const int64_t heads = args.heads;
  for_groups_of_edges(args, [args, heads, d_scores](int64_t first, int64_t end) {
    for (int64_t group = first; group < end; ++group) {
      const int64_t begin = args.starts[group];
      const int64_t stop = args.starts[group + 1];
      for (int64_t edge = begin; edge < stop; ++edge) {
        prefetch_ahead(args, args.values, edge, heads * args.value_width);
        if (args.sums.rows != nullptr) {
          prefetch_ahead(args, args.sums, edge, heads * args.value_width);
        }
        for (int64_t head = 0; head < heads; ++head) {
          d_scores[edge * heads + head] =
              dot_of_head(args.sum_of(group, edge), args.values.of(edge), head, args.value_width);
        }
      }
      for (int64_t head = 0; head < heads; ++head) {
        float mean = 0;
        for (int64_t at = begin * heads + head; at < stop * heads; at += heads) {
          mean += args.weights[at] * d_scores[at];
        }
        for (int64_t edge = begin, at = begin * heads + head; edge < stop; ++edge, at += heads) {
          const float slopes[] = {args.slope, 1};
          const float slope = slopes[args.slope == 1 || score_of(args, edge, head) > 0 ? 1 : 0];
          d_scores[at] = args.weights[at] * (d_scores[at] - mean) * slope;
        }
      }
    }
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
