#include "ops/nn/routing.h"

namespace headrace {
namespace {

Tensor gates_of(const RouterShape& shape, const Tensor& routes) {
  return routes.narrow(1, shape.chosen, shape.chosen);
}

// Before their scales.
Tensor shares_of(const RouterShape& shape, const Tensor& logits, const Tensor& experts) {
  return shape.normalises ? logits.gather(1, experts).softmax(1)
                          : logits.softmax(1).gather(1, experts);
}

}  // namespace

void choose_routes(const RouterShape& shape, const Tensor& logits, const Tensor& routes,
                   const Weight& scales) {
  expect_rows("choose_routes", "the logits", logits, routes.size(0), shape.experts, at::kFloat);
  expect_rows("choose_routes", "the routes", routes, logits.size(0), int64_t{2} * shape.chosen,
              at::kFloat);
  const Tensor experts =
      std::get<1>(logits.topk(shape.chosen, 1, /*largest=*/true, /*sorted=*/false));
  routes.narrow(1, 0, shape.chosen).copy_(experts);
  const Tensor gates = gates_of(shape, routes).copy_(shares_of(shape, logits, experts));
  if (scales.value.defined()) gates.mul_(scales.value.take(experts));
}

void routes_backward(const RouterShape& shape, const Tensor& logits, const Tensor& routes,
                     const Tensor& d_gates, const Weight& scales) {
  expect_rows("routes_backward", "d_gates", d_gates, logits.size(0), shape.chosen, at::kFloat);
  const Tensor experts = routes.narrow(1, 0, shape.chosen).to(at::kLong);
  const Tensor own = d_gates.mul(gates_of(shape, routes));
  const Tensor gates =
      scales.value.defined() ? shares_of(shape, logits, experts) : gates_of(shape, routes);
  if (GradientSink* sink = scales.gradient) {
    sink->for_adding().add_(
        logits.new_zeros(logits.sizes()).scatter_(1, experts, d_gates.mul(gates)).sum(0));
  }
  const Tensor shares =
      shape.normalises ? logits.zero_().scatter_(1, experts, gates) : logits.softmax(1);
  logits.copy_(shares.mul_(own.sum(1, true).neg_())).scatter_add_(1, experts, own);
}

SortedItems sort_routes(const RouterShape& shape, const Tensor& routes) {
  const auto rows = routes.accessor<float, 2>();
  std::vector<int32_t> experts;
  experts.reserve(rows.size(0) * shape.chosen);
  for (int64_t token = 0; token < rows.size(0); ++token) {
    for (int32_t choice = 0; choice < shape.chosen; ++choice) {
      experts.push_back(static_cast<int32_t>(rows[token][choice]));
    }
  }
  return sort_by_type(experts, shape.experts);
}

RowMap map_routes(const RouterShape& shape, const Tensor& routes, const Tensor& order) {
  const Tensor tokens = order.floor_divide(shape.chosen);
  return {tokens, tokens, gates_of(shape, routes).flatten().index_select(0, order)};
}

std::vector<std::span<const Segment>> runs_of(std::span<const Segment> segments,
                                              int64_t most_items) {
  std::vector<std::span<const Segment>> runs;
  while (!segments.empty()) {
    size_t count = 1;
    while (count < segments.size() && segments[count].end - segments[0].begin <= most_items) {
      ++count;
    }
    runs.push_back(segments.first(count));
    segments = segments.subspan(count);
  }
  return runs;
}

}  // namespace headrace
