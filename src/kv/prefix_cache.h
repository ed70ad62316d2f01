#pragma once

#include <valarray>

#include "kv/block_table.h"
#include "kv/group_cache.h"
#include "kv/restore_choice.h"

namespace headrace {

// The KV cache's bookkeeping: which sequence holds which slots of each group. A prefix is shared up
// to the last block at whose end every group has what it needs to go on. A sequence gives its
// blocks up from the last to the first, so a prefix outlasts what follows it.
//
// For one thread, and between steps, but for await().
class PrefixCache {
 public:
  enum class Admission : uint8_t { kAdmitted, kNoRoom, kPromised };
  using SlotCounts = std::valarray<int64_t>;  // By group.
  struct Demand {
    std::span<const TokenId> tokens;
    int64_t reusable = 0;  // Only blocks that start before this token are looked for.
    SlotCounts spare;      // That must be left over. It may be empty.
  };

  // `tiers` is by group, and each has the same ones. A step has up to `step_tokens`.
  PrefixCache(const CacheLayout& layout, const CacheSize& size, std::vector<Tiers> tiers,
              int64_t step_tokens, bool always_loads);

  const CacheLayout& layout() const { return layout_; }

  // Gives the block table all that grow() would, or nothing. What is found in a tier starts to
  // load.
  Admission admit(BlockTable& table, const Demand& demand);
  // Gives it a slot for each of so many tokens, or in a window's group for as many as one more
  // token needs. So it can always go on. Returns false if there is no room.
  bool grow(BlockTable& table, int64_t tokens);
  // What grow() would take for `later` tokens. If it is not admitted, it is taken to hold `tokens`.
  SlotCounts slots_to_come(const BlockTable& table, int64_t tokens, int64_t later) const;
  // Lends its windows slots for a step that ends at this token. Returns how far those reach.
  int64_t reach(BlockTable& table, int64_t end);
  // Before the step that ends those blocks. With states, it takes a snapshot if there is room.
  void add_resume_point(BlockTable& table, std::span<const TokenId> tokens, int64_t blocks,
                        ResumePoint kind);
  // Offers the full blocks of these tokens to others. They are computed, or will be in the next
  // step.
  void publish(BlockTable& table, std::span<const TokenId> computed);
  // The same after a step, and with its snapshots. Gives back what its windows have left behind.
  void end_step(BlockTable& table, std::span<const TokenId> computed);
  // Prepares for other tokens from `position` on. If a shared block or a state has taken those in,
  // it releases the block table and returns false, and the next admission finds what is left.
  bool truncate(BlockTable& table, int64_t position);
  // Has the blocks that it does not keep freed, once every block table has released them.
  void expire(const BlockTable& table);
  void release(BlockTable& table);

  // Waits until this layer of every block table has arrived.
  void await(const CachePlace& place) { groups_[place.group].await(place.layer); }
  // Waits for all of it. Returns false if a slot failed its check, and is gone from the cache: the
  // block table must then be released, and whatever was computed from it dropped.
  bool finish_restore(BlockTable& table);

  // Has the first group use so many slots of its pool. Returns false if a later one is in use.
  bool use_blocks(int64_t slots);

  // Takes the next writes in hand. It is called when no restore is under way.
  void sink(bool wait);
  bool is_sinking() const { return std::ranges::any_of(groups_, &GroupCache::is_sinking); }
  void note_prefill(int64_t tokens, double seconds);
  // Of the first group: those that hold anything, in use or not.
  int64_t held_blocks() const { return groups_[0].pool().slots() - groups_[0].pool().free_slots(); }
  Json statistics() const;

 private:
  friend class Branches;

  // The longest prefix that can be shared, with each group's hits up to its end.
  struct Match {
    int64_t blocks = 0;
    int64_t branch = 0;        // As far as the first group alone goes.
    bool is_promised = false;  // Another sequence is about to make it longer.
    std::vector<std::vector<GroupCache::Hit>> hits;
  };
  struct TierCounters {
    double seconds = 0;
    int64_t passed_over = 0;
  };

  size_t paged_groups() const { return layout_.paged().size(); }
  GroupCache& states() { return groups_.back(); }
  Match match(const BlockTable& table, const Demand& demand, int64_t blocks,
              const std::vector<bool>& passed_over);
  void keep_usable(const BlockTable& table, const Demand& demand, Match& found);
  int64_t fresh_slots(size_t group, const Demand& demand, const Match& found) const;
  bool make_room(const Demand& demand, const Match& found);
  void hold(BlockTable& table, const Demand& demand, const Match& found);
  void withdraw_promise(const BlockKey& key);
  void withdraw_promises(BlockTable& table, int64_t end);
  void slide(BlockTable& table, size_t group, int64_t position);
  void publish_snapshots(BlockTable& table);
  void drop_snapshots(BlockTable& table);

  CacheLayout layout_;
  bool always_loads_;
  std::deque<GroupCache> groups_;
  std::vector<Slot> draft_states_;  // Pinned, for Branches to borrow.
  std::vector<TierCounters> counters_;
  RestoreChoice choice_;
  double timed_until_ = 0;
  std::unordered_map<BlockKey, int, BlockKey::Hash> promises_;
};

// As far as these tokens fill blocks.
void extend_keys(BlockTable& table, std::span<const TokenId> tokens);

}  // namespace headrace
