#pragma once

#include <mutex>

#include "ops/linear/stacked_product.h"
#include "ops/nn/traversal.h"
#include "tasks/graph/data/edge_list.h"

namespace headrace::graph {

// What a matrix has one row for. Each edge stands for one row of each.
enum class Domain : uint8_t {
  kNodes,        // An edge reads its source's row.
  kTargets,      // An edge reads its target's row.
  kEdges,        // This and the next two are in the order of their relations.
  kSourcePairs,  // Each distinct (relation, source).
  kTargetPairs,  // Each distinct (relation, target).
  kWeights,      // No rows: a stack of matrices.
};

inline constexpr size_t kRowDomains = 5;

struct HopSize {
  std::array<int64_t, kRowDomains> rows{};

  // With as many pairs as there can be.
  static HopSize at_most(int64_t nodes, int64_t targets, int64_t edges, int64_t relations);
  int64_t operator[](Domain domain) const { return rows.at(static_cast<size_t>(domain)); }
};

// The edges of one layer, with the indices that its kernels need. Those are made on the host when
// they are first asked for, and then kept on the device. Thread-safe.
class Hop {
 public:
  // The most that it holds, in all, with every index made.
  static int64_t most_bytes(const HopSize& size);

  Hop(EdgeList edges, c10::Device device);

  const HopSize& size() const { return size_; }
  c10::Device device() const { return device_; }

  // The row that each edge stands for.
  Tensor rows_of_edges(Domain domain);
  // The edges that stand for each row.
  EdgeGroups groups(Domain domain);
  // The items of a product from the rows of one domain to those of another. One of the two has
  // relations, and the other is that one too, or the nodes or the targets.
  StackedItems items(Domain from, Domain to);
  // As [edges, 1]: one over the number of edges that share the edge's row.
  Tensor mean_weights(Domain domain);

 private:
  using Indices = std::vector<int32_t>;

  struct Grouping {
    Indices starts;
    Indices order;  // Empty: the edges are in order.
  };

  struct OnDevice {
    Tensor rows_of_edges, starts, order, runs, sources, targets, mean_weights;
  };

  Grouping group_pairs(const Buckets& by_type, const Indices& nodes) const;
  const Grouping& grouping(Domain domain);
  // Of each row, what `of_edges` has for its edges.
  Indices first_of_rows(Domain domain, const Indices& of_edges);
  Indices find_rows(Domain domain);
  Tensor upload(const Indices& indices) const;
  OnDevice& kept(Domain domain) { return kept_.at(static_cast<size_t>(domain)); }

  EdgeList edges_;
  Indices targets_;  // Of each edge.
  c10::Device device_;
  HopSize size_;
  std::mutex mutex_;
  std::array<Grouping, kRowDomains> groupings_;
  std::array<OnDevice, kRowDomains> kept_;
};

}  // namespace headrace::graph
