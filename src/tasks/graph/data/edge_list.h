#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace headrace::graph {

inline constexpr int64_t kMostNodes = 2'000'000'000;
inline constexpr int64_t kMostRelations = 1 << 20;
// That a layer takes at once.
inline constexpr int64_t kMostEdges = 2'000'000'000;

// Edges from any of `nodes` into the first few of them, in the order of target and then relation.
struct EdgeList {
  int64_t nodes = 0;
  int64_t relations = 1;
  std::vector<int32_t> starts{0};  // Of each target's edges, and then their number.
  std::vector<int32_t> sources;
  std::vector<int32_t> types;

  int64_t targets() const { return std::ssize(starts) - 1; }
};

// Edges in any order. Without `types` they have one relation.
struct LooseEdges {
  int64_t nodes = 0;
  int64_t targets = 0;
  int64_t relations = 1;
  std::span<const int64_t> from;
  std::span<const int64_t> to;
  std::span<const int64_t> types;
};

// Throws IndexError for an edge whose node or relation is out of range.
EdgeList sort_edges(const LooseEdges& edges);

// Each target gets one edge from itself, in place of any that it had.
EdgeList with_self_loops(const EdgeList& edges);

// A stable counting sort by keys[item], of `items`, or of all if that is empty. It also gives where
// each key's items start, and then their number.
struct Buckets {
  Buckets(std::span<const int32_t> keys, int64_t key_count, std::span<const int32_t> items = {});

  std::vector<int32_t> starts;
  std::vector<int32_t> order;
};

}  // namespace headrace::graph
