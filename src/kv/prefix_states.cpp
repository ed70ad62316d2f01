// The part of the prefix cache for recurrent layers. A state takes whole slots of the pool, each
// with a key of its own, so every tier keeps and checks states as it does blocks.

#include <algorithm>
#include <ranges>

#include "kv/prefix_cache.h"

namespace headrace {

std::vector<BlockKey> PrefixCache::state_keys(const BlockTable& table, int64_t blocks) const {
  std::vector<BlockKey> keys(layout_.state_blocks);
  for (int64_t piece = 0; piece < std::ssize(keys); ++piece) {
    keys[piece] = state_key(table.keys[blocks - 1], piece);
  }
  return keys;
}

// It asks for the first piece at every block, and then for the whole of the last state.
void PrefixCache::look_up_state(Tier& tier, const BlockTable& table, int64_t blocks) const {
  std::vector<BlockKey> firsts;
  for (const BlockKey& key : std::span(table.keys).first(blocks)) {
    firsts.push_back(state_key(key, 0));
  }
  tier.look_up(firsts);
  while (blocks > 0 && !tier.index().find(firsts[blocks - 1])) --blocks;
  if (blocks > 0) tier.look_up(state_keys(table, blocks));
}

// Leaves the blocks up to the last whole state, and then that state's pieces.
void PrefixCache::end_at_state(std::vector<Hit>& hits) {
  for (size_t blocks = hits.size(); blocks > 0; hits.resize(--blocks)) {
    const BlockMove last = hits.back().move;
    for (int64_t piece = 0; piece < layout_.state_blocks; ++piece) {
      const std::optional<Hit> hit =
          find_hit(state_key(last.key, piece), last.tokens, tiers_.size());
      if (!hit) break;
      hits.push_back(*hit);
    }
    if (hits.size() == blocks + layout_.state_blocks) return;
  }
}

void PrefixCache::add_snapshot(BlockTable& table, std::span<const TokenId> tokens, int64_t blocks,
                               bool lasts) {
  extend_keys(table, tokens);
  const auto is_kept = [&](const BlockKey& key) { return pool_.find(key).has_value(); };
  if (std::ranges::count(table.snapshots, blocks, &BlockTable::Snapshot::blocks) > 0 ||
      std::ranges::all_of(state_keys(table, blocks), is_kept) || !make_room(layout_.state_blocks)) {
    return;
  }
  table.snapshots.insert(
      std::ranges::lower_bound(table.snapshots, blocks, {}, &BlockTable::Snapshot::blocks),
      {blocks, tokens_of_block(tokens, blocks - 1), lasts, pool_.take(layout_.state_blocks)});
}

void PrefixCache::offer_state(const BlockTable& table, const BlockTable::Snapshot& snapshot) {
  for (const BlockKey& key : state_keys(table, snapshot.blocks)) offer(0, key, snapshot.tokens);
}

void PrefixCache::publish_snapshots(BlockTable& table) {
  for (const BlockTable::Snapshot& snapshot : table.snapshots) {
    const std::vector<BlockKey> keys = state_keys(table, snapshot.blocks);
    for (size_t piece = 0; piece < keys.size(); ++piece) {
      pool_.publish(snapshot.slots[piece], keys[piece]);
    }
    table.states_used.push_back(snapshot.blocks);
    if (snapshot.lasts) offer_state(table, snapshot);
    if (const auto older = std::exchange(table.passing, std::nullopt)) {
      std::erase(table.states_used, older->blocks);
      for (const BlockKey& key : state_keys(table, older->blocks)) pool_.drop(key);
    }
    if (!snapshot.lasts) table.passing = snapshot;
  }
  end_step(table);
}

// Gives back what only one step needs.
void PrefixCache::end_step(BlockTable& table) {
  for (const Slot slot : std::exchange(table.origin, {})) pool_.unpin(slot);
  for (const BlockTable::Snapshot& snapshot : std::exchange(table.snapshots, {})) {
    for (const Slot slot : snapshot.slots) pool_.unpin(slot);
  }
}

// Returns the keys of the states that it has used or made.
std::vector<BlockKey> PrefixCache::release_states(BlockTable& table) {
  end_step(table);
  for (const Slot slot : std::exchange(table.state, {})) pool_.unpin(slot);
  if (const auto last = std::exchange(table.passing, std::nullopt)) offer_state(table, *last);
  std::vector<BlockKey> keys;
  for (const int64_t blocks : std::exchange(table.states_used, {})) {
    std::ranges::copy(state_keys(table, blocks), std::back_inserter(keys));
  }
  return keys;
}

StateRoute route_of(const BlockTable& table, int64_t position, int64_t tokens) {
  StateRoute route;
  if (position > 0) route.from = table.origin.empty() ? table.state : table.origin;
  for (const BlockTable::Snapshot& snapshot : table.snapshots) {
    route.stops.push_back({snapshot.blocks * kBlockTokens - position, snapshot.slots});
  }
  route.stops.push_back({tokens, table.state});
  return route;
}

}  // namespace headrace
