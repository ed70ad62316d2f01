#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "base/region.h"
#include "kv/block_index.h"
#include "plan/serving/cache_layout.h"

namespace headrace {

struct BlockMove;

// A group's slots in memory, layer by layer, so that neighbouring slots of one layer are one range.
struct BlockPool {
  CacheGroup group;
  int64_t slots = 0;
  Region memory;
  int64_t layers = group.layers;  // With fewer than a block has, its layers take turns.

  std::byte* at(int64_t layer, Slot slot) const {
    return memory.get() + (layer % layers * slots + slot) * group.layer_bytes;
  }
  // Of a layer of a block that is here. Stored blocks carry it, so it never changes.
  uint64_t checksum_of(const BlockMove& move, int64_t layer) const;
};

// A block on its way between a tier and the pool above it. Both slots are pinned meanwhile.
struct BlockMove {
  BlockKey key;
  BlockTokens tokens{};
  Slot slot = 0;
  Slot above = 0;
  std::vector<uint64_t> checksums;  // By layer, for a tier that keeps them.
  bool failed = false;

  void fail() { std::atomic_ref(failed).store(true); }
};

// A place below a pool that keeps full blocks by their keys.
//
// One thread calls the methods. `done` is called once, maybe at once or on another thread. A
// transfer that goes wrong marks its moves as failed, and is never an error.
class Tier {
 public:
  using Done = std::function<void()>;

  virtual ~Tier() = default;

  virtual const char* name() const = 0;
  BlockIndex& index() { return index_; }

  // Whether it is a pool in its turn, through which the tiers after it load and are stored.
  virtual bool is_pool() const { return false; }
  // Whether other processes change it too. look_up() then brings the index up to date on some keys.
  virtual bool is_shared() const { return false; }
  virtual void look_up(std::span<const BlockKey> /*keys*/) {}
  // Whether it takes no new blocks.
  virtual bool is_read_only() const { return false; }

  // Before a load: whether the slot holds this key and these tokens.
  virtual bool vouch(BlockMove& /*move*/) { return true; }
  // This one may be called from any thread.
  virtual void load(std::span<BlockMove> moves, int64_t layer, Done done) = 0;
  // Lets the index grow, if it may, until this many slots are free.
  virtual void make_room(int64_t /*slots*/) {}
  virtual void store(std::span<BlockMove> moves, Done done) = 0;
  // These slots were used, in this order.
  virtual void note_use(std::span<const Slot> /*slots*/) {}
  // This slot failed its check.
  virtual void note_damage(Slot /*slot*/) {}
  // For the user: why blocks cannot be stored, or nothing.
  virtual std::string trouble() const { return ""; }

 protected:
  explicit Tier(int64_t slots) : index_(slots) {}

  // Calls start(run, layer, done) for each layer from `first` up to `end`, and each run of moves
  // that are neighbours on both sides. A run does not cross a multiple of `boundary` in the tier.
  static void for_each_run(std::span<BlockMove> moves, int64_t first, int64_t end, int64_t boundary,
                           Done done,
                           const std::function<void(std::span<BlockMove>, int64_t, Done)>& start);

 private:
  BlockIndex index_;
};

// A tier that other processes use too. It is absent if `make` is.
struct SharedTier {
  std::function<std::unique_ptr<Tier>(BlockPool above)> make;
  std::function<int64_t(const CacheGroup&)> ram_bytes;
};

}  // namespace headrace
