#pragma once

#include <deque>
#include <future>
#include <unordered_set>

#include "kv/tier.h"

namespace headrace {

// Copies new blocks from one level of the cache into the tier below. Only so many are pinned and
// under way. If the tier falls further behind, a block that gives way before its turn is not kept.
//
// For one thread. The destructor waits for what is under way.
class WriteBehind {
 public:
  WriteBehind(BlockIndex& above, Tier& tier, int64_t most_in_flight)
      : above_(above), tier_(tier), most_in_flight_(most_in_flight) {}
  ~WriteBehind();
  WriteBehind(const WriteBehind&) = delete;
  WriteBehind& operator=(const WriteBehind&) = delete;

  void add(const BlockKey& key, const BlockTokens& tokens);
  void start();
  // Publishes the blocks that have been stored, and tells `on_stored` of each.
  void finish(bool wait, const std::function<void(const BlockMove&)>& on_stored);

  int64_t in_flight() const { return in_flight_; }
  bool is_idle() const { return batches_.empty() && waiting_.empty(); }

 private:
  struct Batch {
    std::vector<BlockMove> moves;
    std::future<void> ended;
  };

  void drop_oldest();

  BlockIndex& above_;
  Tier& tier_;
  int64_t most_in_flight_;
  int64_t in_flight_ = 0;
  std::deque<std::pair<BlockKey, BlockTokens>> waiting_;
  std::deque<Batch> batches_;
  std::unordered_set<BlockKey, BlockKey::Hash> owed_;  // Waiting or under way.
};

}  // namespace headrace
