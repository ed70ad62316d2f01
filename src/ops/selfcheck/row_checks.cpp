// The self-checks of the kernels behind tables and graph layers.

#include "ops/linear/stacked_product.h"
#include "ops/nn/traversal.h"
#include "ops/row_copy.h"
#include "ops/selfcheck/arguments.h"

namespace headrace {
namespace {

Tensor random_rows(Arguments& make, int64_t count, int64_t rows) {
  std::vector<int32_t> picks(count);
  for (int32_t& pick : picks) pick = static_cast<int32_t>(make.between(0, rows - 1));
  return to_int32(picks, make.device());
}

Tensor shuffled_rows(Arguments& make, int64_t count, int64_t rows) {
  const int64_t seed = make.size();
  std::vector<int32_t> picks(count);
  for (int64_t i = 0; i < count; ++i) picks[i] = static_cast<int32_t>(permute(i, rows, seed));
  return to_int32(picks, make.device());
}

}  // namespace

Results try_row_copy(Arguments& make) {
  const int64_t rows = make.size();
  const int64_t cols = make.width();
  const int64_t items = make.size();
  const Tensor from = make.matrix(rows, cols);
  const Tensor to = make.matrix(items + 2, cols);
  const Tensor picks = random_rows(make, items, rows).to(at::kLong);
  copy_rows(from, picks, to, shuffled_rows(make, items, items + 2).to(at::kLong));
  const Tensor in_order = make.matrix(items, cols);
  copy_rows(from, picks, in_order);
  return {to, in_order};
}

Results try_stacked_product(Arguments& make) {
  std::vector<Segment> segments{{0, 0, make.size()}};
  segments.push_back({2, segments[0].end, segments[0].end + make.size()});
  StackedItems items{segments[1].end, runs_of(segments).to(make.device())};
  const int64_t blocks = make.between(1, 2);
  const int64_t in = make.width();
  const int64_t out = make.width();
  const auto rows = [&](int64_t width, Tensor& indices) {
    const int64_t count = make.flip() ? make.size() : items.count;
    if (count != items.count) indices = random_rows(make, items.count, count);
    return make.matrix(count, blocks * width, DType::kF32);
  };
  const Tensor x = rows(in, items.gather);
  const Tensor y = rows(out, items.scatter);
  const Tensor weights = make.vector(3 * blocks * in * out, DType::kF32).view({3, blocks, in, out});
  const Tensor d_weights = weights.clone();
  stacked_weight_gradient(x, y, items, d_weights);
  const Tensor d_x = x.clone();
  stacked_product(y, weights.mT(), items.reversed(), d_x, true);
  stacked_product(x, weights, items, y);
  return {y, d_x, d_weights};
}

Results try_traversal(Arguments& make) {
  // Some groups are empty, and each of the others has one or two sums.
  std::vector<int32_t> starts{0};
  std::vector<int32_t> sum_of_edge;
  int32_t sums = 0;
  for (int64_t group = make.between(2, 6); group > 0; --group) {
    for (int64_t part = make.between(group == 1 ? 1 : 0, 2); part > 0; --part) {
      sum_of_edge.insert(sum_of_edge.end(), make.between(2, 24), sums++);
    }
    starts.push_back(static_cast<int32_t>(sum_of_edge.size()));
  }
  const int64_t edges = starts.back();
  const int64_t groups = std::ssize(starts) - 1;
  const auto of_edges = [&](int64_t cols) {
    const int64_t rows = make.between(3, 9);
    return EdgeRows{make.matrix(rows, cols, DType::kF32), random_rows(make, edges, rows)};
  };
  EdgeScores scores{make.between(1, 3)};
  const int64_t width = scores.heads * make.width();
  const int64_t kind = make.between(1, 3);
  if (kind != 1) {
    const int64_t key_width = scores.heads * make.width();
    scores.keys = of_edges(key_width);
    scores.keys.matrix.div_(8);
    scores.queries = of_edges(key_width);
  }
  if (kind != 2) scores.terms = {of_edges(scores.heads), of_edges(scores.heads)};
  scores.slope = kind == 1 ? 0.2F : 1;
  const EdgeRows values = of_edges(width);
  const bool splits = make.flip();
  const EdgeRows out{make.matrix(splits ? sums : groups, width, DType::kF32),
                     splits ? to_int32(sum_of_edge, make.device()) : Tensor()};
  const EdgeRows d_out{out.matrix.clone(), out.rows};
  const Tensor all_starts = to_int32(starts, make.device());
  const Tensor weights = attend_edges(all_starts, scores, values, out);
  const Tensor d_scores = edge_score_gradient(all_starts, scores, weights, values, d_out);
  const Tensor regrouped = make.matrix(groups, width, DType::kF32);
  const Tensor order = shuffled_rows(make, edges, edges);
  const Tensor given = make.flip() ? weights : Tensor();
  sum_edges({all_starts, order}, given, values, {regrouped}, make.flip());
  return {out.matrix, weights, d_scores, regrouped};
}

}  // namespace headrace
