#pragma once

#include "ops/linear/typed_product.h"

// The choice of experts. A token's route is a row of fp32: its experts, and then their gates.
namespace headrace {

struct RouterShape {
  int32_t experts = 0;
  int32_t chosen = 0;  // For each token.
  // The gates are the softmax of the chosen logits alone. Otherwise it is taken over all of them.
  bool normalises = true;
};

// From fp32 [tokens, experts]. No row's bits depend on the others. With `scales`, each gate is
// multiplied by that of its expert.
void choose_routes(const RouterShape& shape, const Tensor& logits, const Tensor& routes,
                   const Weight& scales = {});

// Turns `logits` into their gradient, from that of the gates, as fp32 [tokens, chosen]. Adds to the
// sink of the scales, if they have one.
void routes_backward(const RouterShape& shape, const Tensor& logits, const Tensor& routes,
                     const Tensor& d_gates, const Weight& scales = {});

// From routes on the host. Before sorting, a token's choice c is item token * chosen + c.
SortedItems sort_routes(const RouterShape& shape, const Tensor& routes);

// Takes each sorted item from its token and back to it, times its gate. `order` is on the routes'
// device.
RowMap map_routes(const RouterShape& shape, const Tensor& routes, const Tensor& order);

// Cuts segments into runs of at most `most_items`, which no segment exceeds.
std::vector<std::span<const Segment>> runs_of(std::span<const Segment> segments,
                                              int64_t most_items);

}  // namespace headrace
