#pragma once

#include <deque>
#include <unordered_map>

#include "kv/restore.h"
#include "kv/write_behind.h"

namespace headrace {

using Tiers = std::vector<std::unique_ptr<Tier>>;

// The slots of one cache group: in the pool that the device computes on, and in the tiers below it.
// Full ones are found by the key of their block, and sink through the tiers behind the caller. It
// knows nothing of sequences, which are only the owners of restores.
//
// For one thread, and between steps, but for await().
class GroupCache {
 public:
  // Level 0 is the pool, and level n is tier n - 1.
  struct Hit {
    size_t level = 0;
    BlockMove move;
  };
  struct Counters {
    int64_t loaded = 0;
    int64_t damaged = 0;
  };

  // So many slots may be pinned for writes to each tier.
  GroupCache(const CacheGroup& group, int64_t slots, Tiers tiers, int64_t most_writing);

  const CacheGroup& group() const { return group_; }
  BlockIndex& pool() { return pool_; }
  const BlockIndex& pool() const { return pool_; }
  const Tiers& tiers() const { return tiers_; }
  const Counters& counters(size_t tier) const { return counters_[tier]; }
  // As the pool and the tiers have a block's key.
  BlockKey own_key(const BlockKey& key) const { return shifted(key, -group_.number); }

  // Asks the shared tiers for a sequence's blocks, and offers them the first `kept` again, as they
  // may have lost what this cache still holds.
  void look_up(std::span<const BlockKey> keys, std::span<const TokenId> tokens, int64_t kept);
  // In the nearest level that has it.
  std::optional<Hit> find(const BlockKey& key, const BlockTokens& tokens);
  // How many of the first pass their tiers' checks, and have room on their way up.
  int64_t count_usable(std::span<Hit> hits);
  // Waits for writes, if that makes so many slots of the pool available. Returns whether they are.
  bool make_room(int64_t slots);

  // Returns a pinned slot for each hit, and then `fresh` more, for which there must be room. Hits
  // in a tier start to load as start_layer() is called for each layer.
  std::vector<Slot> claim(const void* owner, std::span<const Hit> hits, int64_t fresh);
  void start_layer(const void* owner);
  void await(int64_t layer);
  // Waits for all of it. Returns when it began and ended, or nothing if the owner loads nothing.
  std::optional<Interval> await_all(const void* owner);
  // Then publishes what has arrived, and adds its bytes to those of each tier. Returns false if one
  // failed its check, and is gone from the cache.
  bool finish_restore(const void* owner, std::span<int64_t> loaded_bytes);

  // Has a slot of the pool copied to the tiers, if it is still there when its turn comes.
  void offer(const BlockKey& key, const BlockTokens& tokens) {
    offer_below(0, own_key(key), tokens);
  }
  // Makes them the last to give way in every level, and the first of them last of all.
  void touch(std::span<const BlockKey> keys);
  // Takes the next writes in hand. It is called when no restore is under way.
  void sink(bool wait);
  bool is_sinking() const { return !std::ranges::all_of(writes_, &WriteBehind::is_idle); }

 private:
  BlockIndex& level(size_t number) { return number == 0 ? pool_ : tiers_[number - 1]->index(); }
  size_t level_above(size_t tier) const;
  void offer_below(size_t from_level, const BlockKey& key, const BlockTokens& tokens);
  void finish_writes(size_t tier, bool wait);
  void drop_damaged(size_t tier, Slot slot);

  CacheGroup group_;
  BlockIndex pool_;
  Tiers tiers_;
  std::vector<Counters> counters_;
  std::deque<WriteBehind> writes_;
  std::unordered_map<const void*, Restore> restores_;
};

BlockTokens tokens_of_block(std::span<const TokenId> tokens, int64_t block);

}  // namespace headrace
