#include "tasks/graph/data/sampler.h"

#include "base/random.h"

namespace headrace::graph {
namespace {

// Floyd's method. It appends `count` distinct numbers from `first` on, in rising order.
void draw_edges(int64_t first, int64_t choices, int64_t count, uint64_t seed,
                std::vector<int64_t>& edges) {
  const int64_t begin = std::ssize(edges);
  for (int64_t last = choices - count; last < choices; ++last) {
    int64_t drawn = first + last;
    if (count < choices) {
      drawn =
          first + static_cast<int64_t>(random_bits(seed, last) % static_cast<uint64_t>(last + 1));
    }
    const auto place = drawn == first + last
                           ? edges.end()
                           : std::lower_bound(edges.begin() + begin, edges.end(), drawn);
    if (place == edges.end() || *place != drawn) {
      edges.insert(place, drawn);
    } else {
      edges.push_back(first + last);
    }
  }
}

}  // namespace

int64_t count_sampled_edges(const StoredGraph& graph, std::span<const int64_t> targets,
                            int64_t fanout) {
  int64_t count = 0;
  for (const int64_t node : targets) count += std::min(graph.degree(node), fanout);
  return count;
}

int64_t sampling_bytes(int64_t targets, int64_t edges) { return 96 * edges + 32 * targets; }

EdgeList sample_edges(const StoredGraph& graph, std::vector<int64_t>& nodes, int64_t fanout,
                      uint64_t seed) {
  const int64_t count = count_sampled_edges(graph, nodes, fanout);
  if (count + std::ssize(nodes) > kMostEdges) {
    refuse("{} edges are over the limit of {} at once\n  Sample fewer.", count, kMostEdges);
  }
  EdgeList list{.relations = graph.relations()};
  std::vector<int64_t> edges;
  edges.reserve(count);
  for (const int64_t node : nodes) {
    const int64_t degree = graph.degree(node);
    draw_edges(graph.first_edge(node), degree, std::min(degree, fanout), random_bits(seed, node),
               edges);
    list.starts.push_back(static_cast<int32_t>(edges.size()));
  }
  graph.read(edges, list);

  SlotIndex places(std::min(std::ssize(nodes) + count, graph.nodes()));
  for (int32_t place = 0; place < std::ssize(nodes); ++place) places.insert(nodes[place], place);
  for (int32_t& source : list.sources) {
    int32_t& place = places.find(source, [&](int32_t at) { return nodes[at] == source; });
    if (place == SlotIndex::kAbsent) {
      place = static_cast<int32_t>(nodes.size());
      nodes.push_back(source);
    }
    source = place;
  }
  list.nodes = std::ssize(nodes);
  return list;
}

}  // namespace headrace::graph
