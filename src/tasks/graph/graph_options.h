#pragma once

#include "train/options.h"

namespace headrace::graph {

// `model` is the graph's folder. Of the others, those about tokens, precision and adapters have no
// meaning here.
struct GraphOptions : RunOptions {
  std::optional<std::filesystem::path> features;
  std::optional<std::string> layer;  // By default rgcn where edges name relations, and else sage.
  int64_t layers = 2;
  int64_t hidden = 64;
  int64_t heads = 1;
  double dropout = 0.5;
  // By default one over the number of training labels, as a prior that more data outweighs.
  std::optional<double> l2;
  // From the labelled nodes outwards. The last one holds for any further layers.
  std::vector<int64_t> fanouts{25, 10};
  int64_t batch_nodes = 512;
  bool full_graph = false;
  bool directed = false;
};

}  // namespace headrace::graph
