#include "tasks/graph/data/edge_list.h"

#include <numeric>

#include "base/error.h"

namespace headrace::graph {
namespace {

std::vector<int32_t> checked_column(std::span<const int64_t> values, int64_t count,
                                    const char* what) {
  std::vector<int32_t> narrow(values.size());
  for (size_t edge = 0; edge < values.size(); ++edge) {
    if (values[edge] < 0 || values[edge] >= count) {
      throw IndexError(fmt::format("edge {} has the {} {}, but those go from 0 to {}", edge, what,
                                   values[edge], count - 1));
    }
    narrow[edge] = static_cast<int32_t>(values[edge]);
  }
  return narrow;
}

}  // namespace

Buckets::Buckets(std::span<const int32_t> keys, int64_t key_count, std::span<const int32_t> items)
    : starts(key_count + 2), order(keys.size()) {
  for (const int32_t key : keys) ++starts[key + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int32_t place = 0; place < std::ssize(keys); ++place) {
    const int32_t item = items.empty() ? place : items[place];
    order[starts[keys[item] + 1]++] = item;
  }
  starts.pop_back();
}

EdgeList sort_edges(const LooseEdges& edges) {
  if (edges.nodes > kMostNodes || edges.targets < 0 || edges.targets > edges.nodes) {
    refuse("expected up to {} nodes and no more targets, got {} and {}", kMostNodes, edges.nodes,
           edges.targets);
  }
  if (std::ssize(edges.from) + edges.targets > kMostEdges) {
    refuse("{} edges are over the limit of {} at once", edges.from.size(), kMostEdges);
  }
  const std::vector<int32_t> sources = checked_column(edges.from, edges.nodes, "source");
  std::vector<int32_t> types = checked_column(edges.types, edges.relations, "relation");
  types.resize(sources.size());
  Buckets sorted(checked_column(edges.to, edges.targets, "target"), edges.targets,
                 Buckets(types, edges.relations).order);
  EdgeList list{edges.nodes, edges.relations, std::move(sorted.starts)};
  for (const int32_t edge : sorted.order) {
    list.sources.push_back(sources[edge]);
    list.types.push_back(types[edge]);
  }
  return list;
}

EdgeList with_self_loops(const EdgeList& edges) {
  EdgeList looped{edges.nodes, edges.relations};
  for (int32_t target = 0; target < edges.targets(); ++target) {
    looped.sources.push_back(target);
    looped.types.push_back(0);
    for (int32_t edge = edges.starts[target]; edge < edges.starts[target + 1]; ++edge) {
      if (edges.sources[edge] == target) continue;
      looped.sources.push_back(edges.sources[edge]);
      looped.types.push_back(edges.types[edge]);
    }
    looped.starts.push_back(static_cast<int32_t>(looped.sources.size()));
  }
  return looped;
}

}  // namespace headrace::graph
