#pragma once

#include "tasks/graph/data/sampler.h"
#include "tasks/graph/graph_options.h"
#include "tasks/graph/network/network.h"

namespace headrace::graph {

// Some labelled nodes, and all that the network reads to classify them.
struct Batch {
  Tensor nodes;   // Whose inputs it takes: int64, on the host.
  Hops hops;      // The first layer's comes first.
  Tensor labels;  // Of the first few of those nodes: int64, on the device.
};

using BatchPtr = std::shared_ptr<const Batch>;

// The batches of one split, epoch after epoch. Each is a function of its number. With the full
// graph there is one, which is made once: all the split's nodes, and every edge that can reach
// them.
class Batches {
 public:
  // All of it must outlive the batches.
  struct Source {
    const GraphOptions& options;
    const GraphData& data;
    const StoredGraph& graph;
    const Layer& layer;
    c10::Device device;
  };

  static int64_t count_per_epoch(const GraphOptions& options, int64_t nodes);

  Batches(const Source& source, Split split);

  int64_t per_epoch() const { return per_epoch_; }
  // The first layer's comes first. They need no edge to be read.
  std::vector<HopSize> largest_sizes() const;
  // The same for the one batch of the full graph, in little memory. Only the pairs are bounds.
  std::vector<HopSize> measure_sizes() const;
  // For one thread at a time.
  BatchPtr make(int64_t number);

 private:
  int64_t fanout(int64_t depth) const;
  HopSize size_of_hop(int64_t nodes, int64_t targets, int64_t edges) const;

  Source source_;
  const std::vector<int32_t>& members_;
  bool trains_;
  int64_t per_epoch_;
  BatchPtr only_;
};

}  // namespace headrace::graph
