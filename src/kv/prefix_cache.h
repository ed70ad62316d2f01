#pragma once

#include "kv/restore.h"
#include "kv/restore_choice.h"
#include "kv/write_behind.h"

namespace headrace {

// The blocks of one sequence. The cache fills it in.
struct BlockTable {
  // A copy of the recurrent state at the end of some blocks, for other sequences to start from.
  struct Snapshot {
    int64_t blocks = 0;
    BlockTokens tokens{};  // Of the last of them.
    bool lasts = false;    // Otherwise the block table's next one replaces it.
    std::vector<Slot> slots;
  };

  BlockKey root;
  std::vector<BlockKey> keys;  // Of its full blocks, as far as they have been needed.
  std::vector<Slot> slots;     // In the pool. Empty unless it is admitted.
  int64_t full = 0;            // The leading blocks that hold all their tokens, or are arriving.
  int64_t promised = 0;        // Others wait for its blocks up to here, and do not compute them.
  int64_t kept = INT64_MAX;    // No later sequence needs its blocks from here on.
  bool is_looked_up = false;   // In the shared tiers. Once is all, as what is there may be damaged.

  // The rest is for a model with recurrent layers.
  std::vector<Slot> state;           // Its own.
  std::vector<Slot> origin;          // A snapshot that its next step starts from instead.
  std::vector<Snapshot> snapshots;   // That its next step takes, in order.
  std::optional<Snapshot> passing;   // Its latest, if that does not last.
  std::vector<int64_t> states_used;  // The blocks of those that it has taken or started from.
  int64_t branch = 0;                // The blocks that it shares with an earlier sequence.
};

// For its next step, of so many tokens from `position` on.
StateRoute route_of(const BlockTable& table, int64_t position, int64_t tokens);

// The KV cache's bookkeeping: the pool that the device computes on, and the tiers below it. Full
// blocks are shared by their keys, and sink through the tiers behind the caller. A sequence gives
// its blocks up from the last to the first, so a prefix outlasts what follows it. With recurrent
// layers, only a prefix that ends with a snapshot of their state can be shared.
//
// For one thread, and between steps, but for await().
class PrefixCache {
 public:
  enum class Admission : uint8_t { kAdmitted, kNoRoom, kPromised };

  struct Demand {
    std::span<const TokenId> tokens;
    int64_t reusable = 0;  // Only blocks that start before this token are looked for.
    int64_t spare = 0;     // Slots that must be left over.
  };

  PrefixCache(int64_t slots, const CacheLayout& layout, std::vector<std::unique_ptr<Tier>> tiers,
              bool always_loads);

  // Gives the block table a slot for every token, or none. What is found in a tier starts to load.
  Admission admit(BlockTable& table, const Demand& demand);
  // Returns false, and changes nothing, if there is no room.
  bool grow(BlockTable& table, int64_t tokens);
  // Offers the full blocks of these tokens to others. They are computed, or will be in the next
  // step. With states they must be computed, and the step's snapshots are offered too.
  void publish(BlockTable& table, std::span<const TokenId> computed);
  // Has the blocks that it does not keep freed, once every block table has released them.
  void expire(const BlockTable& table);
  void release(BlockTable& table);

  bool has_states() const { return layout_.state_blocks > 0; }
  int64_t state_blocks() const { return layout_.state_blocks; }
  // Has its next step take one, if there is room and the pool lacks it.
  void add_snapshot(BlockTable& table, std::span<const TokenId> tokens, int64_t blocks, bool lasts);

  bool is_restoring(const BlockTable& table) const { return restores_.contains(&table); }
  // Waits until this layer of every block table has arrived.
  void await(int64_t layer);
  // Waits for all of it. Returns false if a block failed its check, and is gone from the cache:
  // the block table must then be released, and whatever was computed from it dropped.
  bool finish_restore(BlockTable& table);

  // Takes the next writes in hand. It is called when no restore is under way.
  void sink(bool wait);
  bool is_sinking() const;
  void note_prefill(int64_t tokens, double seconds);

  // That hold anything, in use or not.
  int64_t held_blocks() const { return pool_.slots() - pool_.free_slots(); }
  Json statistics() const;

 private:
  // Level 0 is the pool, and level n is tier n - 1.
  struct Hit {
    size_t level = 0;
    BlockMove move;
  };

  struct Counters {
    int64_t blocks = 0;  // That were loaded from a tier.
    double seconds = 0;
    int64_t damaged = 0;
    int64_t passed_over = 0;
  };

  BlockIndex& level(size_t number) { return number == 0 ? pool_ : tiers_[number - 1]->index(); }
  size_t level_above(size_t tier) const;
  void offer(size_t from_level, const BlockKey& key, const BlockTokens& tokens);
  static BlockTokens tokens_of_block(std::span<const TokenId> tokens, int64_t block);
  static void extend_keys(BlockTable& table, std::span<const TokenId> tokens);
  void look_up(BlockTable& table, std::span<const TokenId> tokens, int64_t sought);
  std::optional<Hit> find_hit(const BlockKey& key, const BlockTokens& tokens, size_t deepest);
  std::vector<Hit> find_hits(const BlockTable& table, std::span<const TokenId> tokens,
                             int64_t blocks);
  int64_t blocks_in(const std::vector<Hit>& hits) const;
  void keep_usable(std::vector<Hit>& hits);
  void keep_worthwhile(std::vector<Hit>& hits);
  void start_restore(BlockTable& table, std::vector<Hit> hits, std::vector<Slot> above);
  bool make_room(int64_t slots);
  void finish_writes(size_t tier, bool wait);
  void drop_damaged(size_t tier, Slot slot);
  void withdraw_promises(BlockTable& table, int64_t end);

  std::vector<BlockKey> state_keys(const BlockTable& table, int64_t blocks) const;
  void look_up_state(Tier& tier, const BlockTable& table, int64_t blocks) const;
  void end_at_state(std::vector<Hit>& hits);
  void offer_state(const BlockTable& table, const BlockTable::Snapshot& snapshot);
  void publish_snapshots(BlockTable& table);
  void end_step(BlockTable& table);
  std::vector<BlockKey> release_states(BlockTable& table);

  CacheLayout layout_;
  bool always_loads_;
  BlockIndex pool_;
  std::vector<std::unique_ptr<Tier>> tiers_;
  std::vector<Counters> counters_;
  RestoreChoice choice_;
  double timed_until_ = 0;
  std::unordered_map<BlockKey, int, BlockKey::Hash> promises_;
  std::deque<WriteBehind> writes_;
  std::unordered_map<const BlockTable*, Restore> restores_;
};

}  // namespace headrace
