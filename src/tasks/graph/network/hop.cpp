#include "tasks/graph/network/hop.h"

#include <ATen/ops/empty.h>

#include <numeric>

namespace headrace::graph {

HopSize HopSize::at_most(int64_t nodes, int64_t targets, int64_t edges, int64_t relations) {
  return {{nodes, targets, edges, std::min(edges, nodes * relations),
           std::min(edges, targets * relations)}};
}

int64_t Hop::most_bytes(const HopSize& size) {
  // The list; for each of up to three domains two orders, rows and ends; and a sort's temporaries.
  constexpr int64_t kIndicesPerEdge = 3 + 3 * 7 + 4;
  return 4 * (kIndicesPerEdge * size[Domain::kEdges] + 4 * size[Domain::kNodes]);
}

Hop::Hop(EdgeList edges, c10::Device device)
    : edges_(std::move(edges)), targets_(edges_.sources.size()), device_(device) {
  for (int32_t target = 0; target < edges_.targets(); ++target) {
    std::fill(targets_.begin() + edges_.starts[target],
              targets_.begin() + edges_.starts[target + 1], target);
  }
  size_ = {{edges_.nodes, edges_.targets(), std::ssize(targets_)}};
  if (edges_.relations == 1) return;
  for (const Domain pairs : {Domain::kSourcePairs, Domain::kTargetPairs}) {
    size_.rows.at(static_cast<size_t>(pairs)) = std::ssize(grouping(pairs).starts) - 1;
  }
}

Hop::Grouping Hop::group_pairs(const Buckets& by_type, const Indices& nodes) const {
  Grouping pairs{.order = by_type.order};
  for (int64_t type = 0; type < edges_.relations; ++type) {
    int32_t last = -1;
    for (int32_t place = by_type.starts[type]; place < by_type.starts[type + 1]; ++place) {
      const int32_t node = nodes[pairs.order[place]];
      if (std::exchange(last, node) != node) pairs.starts.push_back(place);
    }
  }
  pairs.starts.push_back(by_type.starts.back());
  return pairs;
}

const Hop::Grouping& Hop::grouping(Domain domain) {
  Grouping& own = groupings_.at(static_cast<size_t>(domain));
  if (!own.starts.empty()) return own;
  if (domain == Domain::kTargets) {
    own.starts = edges_.starts;
  } else if (domain == Domain::kNodes) {
    Buckets by_source(edges_.sources, edges_.nodes);
    own = {std::move(by_source.starts), std::move(by_source.order)};
  } else if (domain == Domain::kSourcePairs) {
    const Buckets by_source(edges_.sources, edges_.nodes);
    own = group_pairs(Buckets(edges_.types, edges_.relations, by_source.order), edges_.sources);
  } else if (domain == Domain::kTargetPairs) {
    own = group_pairs(Buckets(edges_.types, edges_.relations), targets_);
  } else {
    own = {Indices(targets_.size() + 1), Buckets(edges_.types, edges_.relations).order};
    std::iota(own.starts.begin(), own.starts.end(), 0);
  }
  return own;
}

Hop::Indices Hop::first_of_rows(Domain domain, const Indices& of_edges) {
  const Grouping& rows = grouping(domain);
  Indices values(rows.starts.size() - 1);
  for (size_t row = 0; row < values.size(); ++row) {
    values[row] = of_edges[rows.order[rows.starts[row]]];
  }
  return values;
}

Hop::Indices Hop::find_rows(Domain domain) {
  if (domain == Domain::kNodes) return edges_.sources;
  if (domain == Domain::kTargets) return targets_;
  const Grouping& rows = grouping(domain);
  Indices of_edges(targets_.size());
  for (int32_t row = 0, place = 0; row + 1 < std::ssize(rows.starts); ++row) {
    for (; place < rows.starts[row + 1]; ++place) of_edges[rows.order[place]] = row;
  }
  return of_edges;
}

Tensor Hop::upload(const Indices& indices) const {
  const Tensor tensor = at::empty({std::ssize(indices)}, at::kInt);
  std::ranges::copy(indices, tensor.data_ptr<int32_t>());
  return tensor.to(device_);
}

Tensor Hop::rows_of_edges(Domain domain) {
  const std::scoped_lock lock(mutex_);
  Tensor& rows = kept(domain).rows_of_edges;
  if (!rows.defined()) rows = upload(find_rows(domain));
  return rows;
}

EdgeGroups Hop::groups(Domain domain) {
  const std::scoped_lock lock(mutex_);
  OnDevice& own = kept(domain);
  if (!own.starts.defined()) {
    if (domain != Domain::kTargets) own.order = upload(grouping(domain).order);
    own.starts = upload(grouping(domain).starts);
  }
  return {own.starts, own.order};
}

StackedItems Hop::items(Domain from, Domain to) {
  const std::scoped_lock lock(mutex_);
  const Domain typed = std::max(from, to);
  const Domain other = std::min(from, to);
  OnDevice& own = kept(typed);
  if (!own.runs.defined()) {
    std::vector<Segment> segments;
    for (int64_t row = 0; const int32_t type : first_of_rows(typed, edges_.types)) {
      if (segments.empty() || segments.back().type != type) segments.push_back({type, row});
      segments.back().end = ++row;
    }
    own.runs = runs_of(segments).to(device_);
  }
  if (from == to) return {size_[typed], own.runs};
  Tensor& ends = other == Domain::kNodes ? own.sources : own.targets;
  if (!ends.defined()) {
    ends = upload(first_of_rows(typed, other == Domain::kNodes ? edges_.sources : targets_));
  }
  const StackedItems gathering{size_[typed], own.runs, ends};
  return typed == to ? gathering : gathering.reversed();
}

Tensor Hop::mean_weights(Domain domain) {
  const std::scoped_lock lock(mutex_);
  Tensor& weights = kept(domain).mean_weights;
  if (weights.defined()) return weights;
  const Indices& starts = grouping(domain).starts;
  const Tensor on_host = at::empty({std::ssize(targets_), 1}, at::kFloat);
  auto* weight = on_host.data_ptr<float>();
  for (const int32_t row : find_rows(domain)) {
    *weight++ = 1 / static_cast<float>(starts[row + 1] - starts[row]);
  }
  return weights = on_host.to(device_);
}

}  // namespace headrace::graph
