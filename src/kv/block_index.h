#pragma once

#include <list>
#include <optional>
#include <queue>
#include <unordered_map>
#include <vector>

#include "kv/block_key.h"

namespace headrace {

// A block's place in one tier.
using Slot = int32_t;

// Which block is in which slot of a tier, and which gives way next. A slot is free, pinned, or
// idle: it has a key and no pin. Cold idle slots give way before the others, and of each kind that
// which was used longest ago.
//
// Not thread-safe.
class BlockIndex {
 public:
  explicit BlockIndex(int64_t slots) { grow(slots); }

  int64_t slots() const { return std::ssize(states_); }
  int64_t free_slots() const { return std::ssize(free_); }
  int64_t available() const { return free_slots() + std::ssize(idle_) + std::ssize(cold_); }
  int64_t keyed() const { return std::ssize(by_key_); }
  bool is_pinned(Slot slot) const { return states_[slot].pins > 0; }
  std::optional<Slot> find(const BlockKey& key) const;

  void grow(int64_t slots);
  // Drops what the slots from here on hold. Returns false, and does nothing, if one is pinned.
  bool shrink(int64_t slots);
  // Pinned slots with no key, in ascending order, so that neighbours can move as one.
  std::vector<Slot> take(int64_t count);
  // For an index whose slots are only names: has the key in the idle slot that was used last.
  void touch(const BlockKey& key);
  void pin(Slot slot);
  void unpin(Slot slot);
  // For a pinned slot. It does nothing if another has the key.
  void publish(Slot slot, const BlockKey& key);
  // For a pinned slot, which is free once its pins have gone.
  void forget(Slot slot);
  // The same for whichever slot has the key, if one does.
  void drop(const BlockKey& key);
  // As forget(), but it can be found until then.
  void expire(Slot slot) { states_[slot].expires = true; }
  // For a pinned slot. It is so until it is taken again.
  void set_cold(Slot slot, bool is_cold) { states_[slot].is_cold = is_cold; }

 private:
  struct State {
    std::optional<BlockKey> key;
    int32_t pins = 0;
    bool expires = false;
    bool is_cold = false;
    std::list<Slot>::iterator place;  // If it is idle.
  };

  std::vector<State> states_;
  std::unordered_map<BlockKey, Slot, BlockKey::Hash> by_key_;
  // The lowest first: memory that was never touched costs nothing.
  std::priority_queue<Slot, std::vector<Slot>, std::greater<>> free_;
  std::list<Slot> idle_;
  std::list<Slot> cold_;
};

}  // namespace headrace
