#include "tasks/graph/data/batches.h"

#include "base/random.h"
#include "base/sizes.h"
#include "base/system.h"
#include "base/trace.h"

namespace headrace::graph {

int64_t Batches::count_per_epoch(const GraphOptions& options, int64_t nodes) {
  return ceil_div(nodes, options.full_graph ? kMostNodes : options.batch_nodes);
}

Batches::Batches(const Source& source, Split split)
    : source_(source),
      members_(source.data.nodes_in(split)),
      trains_(split == Split::kTrain),
      per_epoch_(count_per_epoch(source.options, std::ssize(members_))) {}

int64_t Batches::fanout(int64_t depth) const {
  const std::vector<int64_t>& fanouts = source_.options.fanouts;
  if (source_.options.full_graph) return kAllNeighbours;
  return fanouts[std::min(depth, std::ssize(fanouts) - 1)];
}

HopSize Batches::size_of_hop(int64_t nodes, int64_t targets, int64_t edges) const {
  return HopSize::at_most(nodes, targets, edges + (source_.layer.adds_self_loops() ? targets : 0),
                          source_.graph.relations());
}

std::vector<HopSize> Batches::largest_sizes() const {
  const StoredGraph& graph = source_.graph;
  std::vector<HopSize> sizes;
  int64_t targets = ceil_div(std::ssize(members_), std::max<int64_t>(per_epoch_, 1));
  for (int64_t depth = 0; depth < source_.options.layers; ++depth) {
    const int64_t edges =
        std::min(targets * std::min(fanout(depth), graph.largest_degree()), graph.edges());
    const int64_t nodes = std::min(targets + edges, graph.nodes());
    sizes.insert(sizes.begin(), size_of_hop(nodes, targets, edges));
    targets = nodes;
  }
  return sizes;
}

std::vector<HopSize> Batches::measure_sizes() const {
  constexpr size_t kEdgesPerRead = 1 << 15;
  const StoredGraph& graph = source_.graph;
  std::vector<bool> is_reached(graph.nodes());
  for (const int32_t node : members_) is_reached[node] = true;
  std::vector<HopSize> sizes;
  int64_t nodes = std::ssize(members_);
  for (int64_t depth = 0; depth < source_.options.layers; ++depth) {
    const std::vector<bool> is_target = is_reached;
    const int64_t targets = nodes;
    int64_t edges = 0;
    std::vector<int64_t> unread;
    const auto read = [&] {
      EdgeList list;
      graph.read(unread, list);
      for (const int32_t source : list.sources) {
        nodes += is_reached[source] ? 0 : 1;
        is_reached[source] = true;
      }
      edges += std::ssize(unread);
      unread.clear();
    };
    for (int64_t node = 0; node < graph.nodes(); ++node) {
      for (int64_t edge = 0; is_target[node] && edge < graph.degree(node); ++edge) {
        unread.push_back(graph.first_edge(node) + edge);
        if (unread.size() == kEdgesPerRead) read();
      }
    }
    read();
    sizes.insert(sizes.begin(), size_of_hop(nodes, targets, edges));
  }
  return sizes;
}

BatchPtr Batches::make(int64_t number) {
  if (only_) return only_;
  const double start_seconds = now_seconds();
  const auto& [options, data, graph, layer, device] = source_;
  const uint64_t seed = random_bits(options.hyperparameters.seed, trains_ ? 1 : 2);
  const int64_t count = std::ssize(members_);
  const int64_t part = number % per_epoch_;
  const bool shuffles = trains_ && options.shuffle && per_epoch_ > 1;
  std::vector<int64_t> nodes;
  std::vector<int64_t> labels;
  for (int64_t at = part * count / per_epoch_; at < (part + 1) * count / per_epoch_; ++at) {
    nodes.push_back(members_[shuffles ? permute(at, count, seed + number / per_epoch_) : at]);
    labels.push_back(data.label_of(nodes.back()));
  }
  Hops hops;
  for (int64_t depth = 0; depth < options.layers; ++depth) {
    const uint64_t own_seed = random_bits(random_bits(seed, number), depth);
    std::shared_ptr<Hop> hop =
        layer.make_hop(sample_edges(graph, nodes, fanout(depth), own_seed), device);
    Interpreter::prepare(layer.program_for(hop->size()), *hop, trains_);
    hops.insert(hops.begin(), std::move(hop));
  }
  auto batch = std::make_shared<const Batch>(
      Batch{to_tensor(nodes, c10::kCPU), std::move(hops), to_tensor(labels, device)});
  if (options.full_graph) only_ = batch;
  trace_span(Track::kHost, "sample", start_seconds);
  return batch;
}

}  // namespace headrace::graph
