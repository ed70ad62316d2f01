#pragma once

#include "tasks/graph/data/stored_graph.h"

namespace headrace::graph {

inline constexpr int64_t kAllNeighbours = kMostEdges;

// The edges that sample_edges gives.
int64_t count_sampled_edges(const StoredGraph& graph, std::span<const int64_t> targets,
                            int64_t fanout);

// The most that it allocates, with its result.
int64_t sampling_bytes(int64_t targets, int64_t edges);

// For each of the distinct `nodes`, up to `fanout` of the edges into it, drawn uniformly and
// without replacement, as a function of the seed and the node. Sources that are new are appended to
// `nodes`, and the edges name nodes by their places there.
EdgeList sample_edges(const StoredGraph& graph, std::vector<int64_t>& nodes, int64_t fanout,
                      uint64_t seed);

}  // namespace headrace::graph
