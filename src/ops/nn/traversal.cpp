#include "ops/nn/traversal.h"

#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/repeat_interleave.h>

#include "base/error.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

int64_t edges_of(const EdgeRows& values) {
  return (values.rows.defined() ? values.rows : values.matrix).size(0);
}

IndexedRows checked_rows(const EdgeRows& rows, int64_t edges, int64_t cols) {
  if (!rows.matrix.defined()) return {};
  expect_rows("traversal", "rows", rows.matrix, rows.matrix.size(0), cols, at::kFloat);
  HEADRACE_CHECK(!rows.rows.defined() || rows.rows.numel() == edges,
                 "traversal: expected a row for each of {} edges", edges);
  return to_indexed_rows(rows.matrix, rows.rows);
}

// One call, as the kernels take it and as the references do.
struct Traversal {
  EdgeGroups groups;
  EdgeScores scores;
  Tensor weights;
  EdgeRows values;
  EdgeRows sums;
  int64_t edges = edges_of(values);

  TraversalArgs checked_args() const {
    const int64_t heads = scores.heads;
    const int64_t width = values.matrix.size(1) / heads;
    const int64_t key_width = scores.keys.matrix.defined() ? scores.keys.matrix.size(1) / heads : 0;
    const int64_t count = groups.starts.numel() - 1;
    expect_rows("traversal", "the weights", weights, edges, heads, at::kFloat);
    HEADRACE_CHECK(sums.rows.defined() ? !groups.order.defined() : sums.matrix.size(0) == count,
                   "traversal: expected a sum for each of {} groups, or edges in order", count);
    return {.groups = count,
            .starts = groups.starts.data_ptr<int32_t>(),
            .order = data_or_null<int32_t>(groups.order),
            .heads = heads,
            .terms = {checked_rows(scores.terms[0], edges, heads),
                      checked_rows(scores.terms[1], edges, heads)},
            .keys = checked_rows(scores.keys, edges, heads * key_width),
            .queries = checked_rows(scores.queries, edges, heads * key_width),
            .key_width = key_width,
            .slope = scores.slope,
            .weights = data_or_null<float>(weights),
            .values = checked_rows(values, edges, heads * width),
            .value_width = width,
            .sums = checked_rows(sums, edges, heads * width)};
  }

  const Kernels* kernels() const {
    return kernels_for(Operation::kTraversal,
                       {groups.starts, groups.order, weights, values.matrix, values.rows,
                        sums.matrix, sums.rows, scores.terms[0].matrix, scores.terms[1].matrix,
                        scores.keys.matrix, scores.queries.matrix});
  }

  Tensor group_of_edge() const {
    Tensor by_place =
        at::repeat_interleave(groups.starts.diff().to(at::kLong), std::optional(edges));
    if (!groups.order.defined()) return by_place;
    return by_place.clone().index_copy_(0, groups.order.to(at::kLong), by_place);
  }

  Tensor sum_of_edge() const {
    return sums.rows.defined() ? sums.rows.to(at::kLong) : group_of_edge();
  }

  // [edges, heads, width of a head]
  Tensor by_head(const EdgeRows& rows) const {
    const Tensor own = rows.rows.defined() ? rows.matrix.index_select(0, rows.rows) : rows.matrix;
    return own.unflatten(1, {scores.heads, -1});
  }

  Tensor raw_scores() const {
    Tensor sum = weights.new_zeros(weights.sizes());
    for (const EdgeRows& term : scores.terms) {
      if (term.matrix.defined()) sum.add_(by_head(term).squeeze(2));
    }
    if (!scores.keys.matrix.defined()) return sum;
    return sum.add_(by_head(scores.keys).mul(by_head(scores.queries)).sum(2));
  }

  // For each edge, its group's "sum" or "amax".
  Tensor over_group(const Tensor& of_edges, const char* reduction) const {
    const Tensor group = group_of_edge();
    return of_edges.new_zeros({groups.starts.numel() - 1, scores.heads})
        .scatter_reduce_(0, group.unsqueeze(1).expand_as(of_edges), of_edges, reduction, false)
        .index_select(0, group);
  }

  void run(bool adds) const {
    TraversalArgs args = checked_args();
    args.adds = adds;
    if (const Kernels* tuned = kernels(); tuned != nullptr && edges > 0) {
      tuned->traverse(args);
      return;
    }
    if (!adds) sums.matrix.zero_();
    if (edges == 0) return;
    if (args.has_scores()) {
      const Tensor active = at::leaky_relu(raw_scores(), scores.slope);
      weights.copy_(active.sub(over_group(active, "amax")).exp_());
      weights.div_(over_group(weights, "sum"));
    }
    const Tensor rows = by_head(values);
    sums.matrix.index_add_(0, sum_of_edge(),
                           (weights.defined() ? rows.mul(weights.unsqueeze(2)) : rows).flatten(1));
  }
};

}  // namespace

void sum_edges(const EdgeGroups& groups, const Tensor& weights, const EdgeRows& values,
               const EdgeRows& sums, bool adds) {
  Traversal{groups, {weights.defined() ? weights.size(1) : 1}, weights, values, sums}.run(adds);
}

Tensor attend_edges(const Tensor& starts, const EdgeScores& scores, const EdgeRows& values,
                    const EdgeRows& sums) {
  Tensor weights = values.matrix.new_empty({edges_of(values), scores.heads});
  Traversal{{starts}, scores, weights, values, sums}.run(false);
  return weights;
}

Tensor edge_score_gradient(const Tensor& starts, const EdgeScores& scores, const Tensor& weights,
                           const EdgeRows& values, const EdgeRows& d_sums) {
  const Traversal call{{starts}, scores, weights, values, d_sums};
  const TraversalArgs args = call.checked_args();
  Tensor d_scores = weights.new_empty(weights.sizes());
  if (call.edges == 0) return d_scores;
  if (const Kernels* kernels = call.kernels()) {
    kernels->score_gradient(args, d_scores.data_ptr<float>());
    return d_scores;
  }
  const Tensor d_weights =
      call.by_head({d_sums.matrix, call.sum_of_edge()}).mul(call.by_head(values)).sum(2);
  d_scores = d_weights.sub(call.over_group(d_weights.mul(weights), "sum")).mul_(weights);
  return d_scores.where(call.raw_scores().gt(0), d_scores.mul(scores.slope));
}

}  // namespace headrace
