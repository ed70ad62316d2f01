#pragma once

#include <array>

#include "ops/tensor.h"

// The fused edge traversal: scores, a softmax for each group of edges, and a weighted sum. No value
// as wide as a row is ever stored for an edge. Values are fp32. Indices are int32, and trusted.
namespace headrace {

struct EdgeGroups {
  Tensor starts;  // Of each group in `order`, and then the number of edges.
  Tensor order;   // Absent: the edges are in the order of their numbers.
};

// A matrix, and the row of it that each edge stands for.
struct EdgeRows {
  Tensor matrix;
  Tensor rows;
};

// For each head, leaky_relu(terms + keys . queries). Either part may be absent.
struct EdgeScores {
  int64_t heads = 1;
  std::array<EdgeRows, 2> terms;  // [rows, heads]
  EdgeRows keys;
  EdgeRows queries;
  float slope = 1;  // From 0 to 1.
};

// sums[group] = the sum of weights[edge, head] values[edge], where each head has an equal share of
// the columns. Absent weights are 1. Values without `rows` have one row for each edge. If `sums`
// has `rows`, the edges are in order, and each stretch of a group that names one row goes there.
//
// Over the edges grouped otherwise, this is also the gradient of values, terms, keys and queries.
void sum_edges(const EdgeGroups& groups, const Tensor& weights, const EdgeRows& values,
               const EdgeRows& sums, bool adds = false);

// The same for edges in order, with the softmax of the scores as weights. Returns those weights.
Tensor attend_edges(const Tensor& starts, const EdgeScores& scores, const EdgeRows& values,
                    const EdgeRows& sums);

// The gradient of the scores before their activation, as [edges, heads].
Tensor edge_score_gradient(const Tensor& starts, const EdgeScores& scores, const Tensor& weights,
                           const EdgeRows& values, const EdgeRows& d_sums);

}  // namespace headrace
