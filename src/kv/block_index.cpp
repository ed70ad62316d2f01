#include "kv/block_index.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"

namespace headrace {

std::optional<Slot> BlockIndex::find(const BlockKey& key) const {
  const auto found = by_key_.find(key);
  return found != by_key_.end() ? std::optional(found->second) : std::nullopt;
}

void BlockIndex::grow(int64_t slots) {
  for (auto slot = static_cast<Slot>(states_.size()); slot < slots; ++slot) free_.push(slot);
  states_.resize(std::max<size_t>(slots, states_.size()));
}

bool BlockIndex::shrink(int64_t slots) {
  const auto rest = states_ | std::views::drop(slots);
  if (std::ranges::any_of(rest, &State::pins)) return false;
  for (const State& state : rest) {
    if (state.key) drop(BlockKey(*state.key));
  }
  states_.resize(std::min<size_t>(slots, states_.size()));
  for (auto all = std::exchange(free_, {}); !all.empty() && all.top() < slots; all.pop()) {
    free_.push(all.top());
  }
  return true;
}

std::vector<Slot> BlockIndex::take(int64_t count) {
  HEADRACE_CHECK(count <= available(), "BlockIndex: {} slots are wanted, of {}", count,
                 available());
  std::vector<Slot> taken(count);
  for (Slot& slot : taken) {
    if (free_.empty()) {
      slot = (cold_.empty() ? idle_ : cold_).front();
      pin(slot);
      forget(slot);
    } else {
      slot = free_.top();
      free_.pop();
      states_[slot].pins = 1;
    }
    states_[slot].is_cold = false;
  }
  std::ranges::sort(taken);
  return taken;
}

void BlockIndex::touch(const BlockKey& key) {
  const std::optional<Slot> found = find(key);
  const Slot slot = found ? *found : take(1)[0];
  found ? pin(slot) : publish(slot, key);
  unpin(slot);
}

void BlockIndex::pin(Slot slot) {
  State& state = states_[slot];
  HEADRACE_CHECK(state.pins > 0 || state.key, "BlockIndex: slot {} is free", slot);
  if (state.pins++ == 0) (state.is_cold ? cold_ : idle_).erase(state.place);
}

void BlockIndex::unpin(Slot slot) {
  State& state = states_[slot];
  HEADRACE_CHECK(state.pins > 0, "BlockIndex: slot {} is not pinned", slot);
  if (--state.pins > 0) return;
  if (std::exchange(state.expires, false)) forget(slot);
  if (state.key) {
    std::list<Slot>& order = state.is_cold ? cold_ : idle_;
    state.place = order.insert(order.end(), slot);
  } else {
    free_.push(slot);
  }
}

void BlockIndex::publish(Slot slot, const BlockKey& key) {
  if (by_key_.emplace(key, slot).second) states_[slot].key = key;
}

void BlockIndex::forget(Slot slot) {
  if (const std::optional<BlockKey> key = std::exchange(states_[slot].key, std::nullopt)) {
    by_key_.erase(*key);
  }
}

void BlockIndex::drop(const BlockKey& key) {
  if (const std::optional<Slot> slot = find(key)) {
    pin(*slot);
    forget(*slot);
    unpin(*slot);
  }
}

}  // namespace headrace
