// The part of the prefix cache for recurrent layers. A state takes whole slots of the pool, each
// with a key of its own, so every tier keeps and checks states as it does blocks.

#include <algorithm>
#include <ranges>

#include "kv/prefix_cache.h"

namespace headrace {

std::vector<BlockKey> PrefixCache::state_keys(const Chain& chain, int64_t blocks) const {
  std::vector<BlockKey> keys(layout_.state_blocks);
  for (int64_t piece = 0; piece < std::ssize(keys); ++piece) {
    keys[piece] = state_key(chain.keys[blocks - 1], piece);
  }
  return keys;
}

// It asks for the first piece at every block, and then for the whole of the last state.
void PrefixCache::look_up_state(Tier& tier, const Chain& chain, int64_t blocks) const {
  std::vector<BlockKey> firsts;
  for (const BlockKey& key : std::span(chain.keys).first(blocks)) {
    firsts.push_back(state_key(key, 0));
  }
  tier.look_up(firsts);
  while (blocks > 0 && !tier.index().find(firsts[blocks - 1])) --blocks;
  if (blocks > 0) tier.look_up(state_keys(chain, blocks));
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

void PrefixCache::add_snapshot(Chain& chain, std::span<const TokenId> tokens, int64_t blocks,
                               bool lasts) {
  extend_keys(chain, tokens);
  const auto is_kept = [&](const BlockKey& key) { return pool_.find(key).has_value(); };
  if (std::ranges::count(chain.snapshots, blocks, &Chain::Snapshot::blocks) > 0 ||
      std::ranges::all_of(state_keys(chain, blocks), is_kept) || !make_room(layout_.state_blocks)) {
    return;
  }
  chain.snapshots.insert(
      std::ranges::lower_bound(chain.snapshots, blocks, {}, &Chain::Snapshot::blocks),
      {blocks, tokens_of_block(tokens, blocks - 1), lasts, pool_.take(layout_.state_blocks)});
}

void PrefixCache::offer_state(const Chain& chain, const Chain::Snapshot& snapshot) {
  for (const BlockKey& key : state_keys(chain, snapshot.blocks)) offer(0, key, snapshot.tokens);
}

void PrefixCache::publish_snapshots(Chain& chain) {
  for (const Chain::Snapshot& snapshot : chain.snapshots) {
    const std::vector<BlockKey> keys = state_keys(chain, snapshot.blocks);
    for (size_t piece = 0; piece < keys.size(); ++piece) {
      pool_.publish(snapshot.slots[piece], keys[piece]);
    }
    chain.states_used.push_back(snapshot.blocks);
    if (snapshot.lasts) offer_state(chain, snapshot);
    if (const auto older = std::exchange(chain.passing, std::nullopt)) {
      std::erase(chain.states_used, older->blocks);
      for (const BlockKey& key : state_keys(chain, older->blocks)) pool_.drop(key);
    }
    if (!snapshot.lasts) chain.passing = snapshot;
  }
  end_step(chain);
}

// Gives back what only one step needs.
void PrefixCache::end_step(Chain& chain) {
  for (const Slot slot : std::exchange(chain.origin, {})) pool_.unpin(slot);
  for (const Chain::Snapshot& snapshot : std::exchange(chain.snapshots, {})) {
    for (const Slot slot : snapshot.slots) pool_.unpin(slot);
  }
}

// Returns the keys of the states that it has used or made.
std::vector<BlockKey> PrefixCache::release_states(Chain& chain) {
  end_step(chain);
  for (const Slot slot : std::exchange(chain.state, {})) pool_.unpin(slot);
  if (const auto last = std::exchange(chain.passing, std::nullopt)) offer_state(chain, *last);
  std::vector<BlockKey> keys;
  for (const int64_t blocks : std::exchange(chain.states_used, {})) {
    std::ranges::copy(state_keys(chain, blocks), std::back_inserter(keys));
  }
  return keys;
}

StateRoute route_of(const Chain& chain, int64_t position, int64_t tokens) {
  StateRoute route;
  if (position > 0) route.from = chain.origin.empty() ? chain.state : chain.origin;
  for (const Chain::Snapshot& snapshot : chain.snapshots) {
    route.stops.push_back({snapshot.blocks * kBlockTokens - position, snapshot.slots});
  }
  route.stops.push_back({tokens, chain.state});
  return route;
}

}  // namespace headrace
