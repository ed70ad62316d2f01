#pragma once

#include "run/options.h"

namespace headrace::graph {

// `model` is the graph's folder.
struct GraphOptions : RunOptions {
  std::optional<std::filesystem::path> features;
  std::optional<std::string> layer;  // By default rgcn where edges name relations, and else sage.
  int64_t layers = 2;
  int64_t hidden = 64;
  int64_t heads = 1;
  double dropout = 0.5;
  // Unless the valid split chooses it, the default is one over the number of training labels, as a
  // prior that more data outweighs.
  std::optional<double> l2;
  bool has_usual_rate = false;  // The user gave none, so the valid split may choose a lower one.
  // From the labelled nodes outwards. The last one holds for any further layers.
  std::vector<int64_t> fanouts{25, 10};
  int64_t batch_nodes = 512;
  bool full_graph = false;
  bool directed = false;
};

}  // namespace headrace::graph
