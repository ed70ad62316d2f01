#pragma once

#include "tasks/graph/network/ir.h"

// Rewrites that leave a program's result as it is, but for rounding. They know no layer.
namespace headrace::graph {

struct Passes {
  // Compact materialisation: a product on edges is computed once for each distinct row and
  // relation that it is given.
  bool compact = true;
  // The reordering of linear operators. Weights are multiplied with each other before rows are, a
  // sum over edges goes before a product, and a product moves from the keys to the queries.
  bool reorder = true;
};

// Every program that the passes can make of this one. Whether a reordering pays depends on the
// edges, so the choice among them waits for those.
std::vector<Program> alternatives(const Program& program, const Passes& passes);

// Of a forward and a backward pass, in about a core's cycles.
double estimate_cost(const Program& program, const HopSize& size);

}  // namespace headrace::graph
