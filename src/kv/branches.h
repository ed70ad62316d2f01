#pragma once

#include "kv/prefix_cache.h"

namespace headrace {

// Room in the cache for a tree of drafted tokens, whose root is a sequence's last known token.
//
// A token's keys must lie at its position, after those of its ancestors, or attention would add its
// terms in another order than it does without drafts. So a node goes on in its parent's blocks if
// it is the first to, and otherwise forks: it shares the full blocks and copies the last. A
// recurrent state cannot be taken back, so each node's goes to a slot of its own, and the tree must
// be a chain.
//
// It lasts for one step, and the cache and the block table must outlive it.
class Branches {
 public:
  // The root is node 0, and stands at `position`. With `is_scratch` nothing is written to the
  // sequence's own slots, and even the root must be added. Otherwise it is computed as any token
  // is.
  Branches(PrefixCache& cache, BlockTable& table, int64_t position, bool is_scratch = false);
  ~Branches();
  Branches(const Branches&) = delete;
  Branches& operator=(const Branches&) = delete;

  bool has(int32_t node) const { return node < std::ssize(places_) && places_[node].branch >= 0; }
  // After its parent, which for the root is -1. Returns false if there is no room for it.
  bool add(int32_t node, int32_t parent);

  // Once all are added: appends the runs and routes of these nodes, among which a parent comes
  // before its children. With `follows_root`, the last of those that are there end with the root.
  void append(std::span<const int32_t> nodes, bool follows_root, CachedTokens& rows) const;

  // In place of PrefixCache::end_step, where `computed` ends with this node.
  void keep(int32_t node, std::span<const TokenId> computed);

 private:
  struct Branch {
    std::vector<std::vector<Slot>> slots;  // By group. The trunk's are the block table's.
    std::vector<Slot> lenders;             // By group, or none.
    int64_t start = 0;
    int64_t end = 0;
  };
  struct Place {
    int32_t branch = -1;
    int32_t parent = -1;
    int64_t position = 0;
    Slot state = -1;
  };

  std::vector<Slot>& slots_of(int32_t branch, size_t group);
  const std::vector<Slot>& slots_of(int32_t branch, size_t group) const;
  bool take_block(Branch& branch, int64_t block);
  bool extend(int32_t branch);
  bool fork(int32_t from, int64_t position);
  void adopt_blocks(const Place& last);
  Slot adopt_states(int32_t node);

  PrefixCache& cache_;
  BlockTable& table_;
  int64_t root_position_;
  bool is_scratch_;
  std::vector<Branch> branches_;
  std::vector<Place> places_;                   // By node.
  std::vector<std::pair<size_t, Slot>> taken_;  // With their groups.
  std::vector<Slot> states_;
};

}  // namespace headrace
