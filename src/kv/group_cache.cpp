#include "kv/group_cache.h"

#include <ranges>

namespace headrace {

BlockTokens tokens_of_block(std::span<const TokenId> tokens, int64_t block) {
  BlockTokens own;
  std::ranges::copy(tokens.subspan(block * kBlockTokens, kBlockTokens), own.begin());
  return own;
}

GroupCache::GroupCache(const CacheGroup& group, int64_t slots, Tiers tiers, int64_t most_writing)
    : group_(group), pool_(slots), tiers_(std::move(tiers)), counters_(tiers_.size()) {
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    writes_.emplace_back(level(level_above(tier)), *tiers_[tier], most_writing);
  }
}

size_t GroupCache::level_above(size_t tier) const {
  while (tier > 0 && !tiers_[tier - 1]->is_pool()) --tier;
  return tier;
}

// Finding.

void GroupCache::look_up(std::span<const BlockKey> keys, std::span<const TokenId> tokens,
                         int64_t kept) {
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    if (!tiers_[tier]->is_shared()) continue;
    std::vector<BlockKey> own;
    for (const BlockKey& key : keys) own.push_back(own_key(key));
    tiers_[tier]->look_up(own);
    for (int64_t block = 0; block < std::min(std::ssize(own), kept); ++block) {
      if (level(level_above(tier)).find(own[block])) {
        writes_[tier].add(own[block], tokens_of_block(tokens, block));
      }
    }
  }
}

std::optional<GroupCache::Hit> GroupCache::find(const BlockKey& key, const BlockTokens& tokens) {
  for (size_t number = 0; number <= tiers_.size(); ++number) {
    if (const std::optional<Slot> slot = level(number).find(own_key(key))) {
      return Hit{number, {own_key(key), tokens, *slot}};
    }
  }
  return std::nullopt;
}

int64_t GroupCache::count_usable(std::span<Hit> hits) {
  for (size_t tier = tiers_.size(); tier-- > 0;) {
    // A block from further down needs a slot here on its way, and one from here keeps its own.
    int64_t room = tiers_[tier]->is_pool() && tier + 1 < tiers_.size() ? level(tier + 1).available()
                                                                       : INT64_MAX;
    for (size_t block = 0; block < hits.size(); ++block) {
      BlockMove& move = hits[block].move;
      if (hits[block].level == tier + 1 && !tiers_[tier]->vouch(move)) {
        level(tier + 1).pin(move.slot);
        drop_damaged(tier, move.slot);
        level(tier + 1).unpin(move.slot);
        hits = hits.first(block);
      } else if (hits[block].level > tier && --room < 0) {
        hits = hits.first(block);
      }
    }
  }
  return std::ssize(hits);
}

bool GroupCache::make_room(int64_t slots) {
  const int64_t lacking = slots - pool_.available();
  if (lacking <= 0) return true;
  int64_t in_flight = 0;
  size_t tiers = 0;
  for (; tiers < tiers_.size() && level_above(tiers) == 0; ++tiers) {
    in_flight += writes_[tiers].in_flight();
  }
  for (size_t tier = 0; tier < tiers && lacking <= in_flight; ++tier) finish_writes(tier, true);
  return pool_.available() >= slots;
}

// Restoring.

std::vector<Slot> GroupCache::claim(const void* owner, std::span<const Hit> hits, int64_t fresh) {
  for (const Hit& hit : hits) level(hit.level).pin(hit.move.slot);
  const int64_t loading = std::ssize(hits) - std::ranges::count(hits, 0, &Hit::level);
  const std::vector<Slot> taken = pool_.take(loading + fresh);
  auto next = taken.begin();
  std::vector<Slot> slots;
  for (const Hit& hit : hits) slots.push_back(hit.level == 0 ? hit.move.slot : *next++);
  slots.insert(slots.end(), next, taken.end());
  if (loading == 0) return slots;

  std::vector<Slot> above = slots;
  std::vector<std::vector<BlockMove>> moves(tiers_.size());
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    const auto passes = [&](const Hit& hit) {
      return hit.level > tier + 1 && tiers_[tier]->is_pool();
    };
    const std::vector<Slot> passing = level(tier + 1).take(std::ranges::count_if(hits, passes));
    next = passing.begin();
    for (size_t block = 0; block < hits.size(); ++block) {
      if (hits[block].level != tier + 1 && !passes(hits[block])) continue;
      BlockMove& move = moves[tier].emplace_back(hits[block].move);
      if (passes(hits[block])) move.slot = *next++;
      move.above = std::exchange(above[block], move.slot);
    }
  }
  restores_.try_emplace(owner, tiers_, std::move(moves), group_.layers);
  return slots;
}

void GroupCache::start_layer(const void* owner) {
  if (const auto found = restores_.find(owner); found != restores_.end()) {
    found->second.start_layer();
  }
}

void GroupCache::await(int64_t layer) {
  for (Restore& restore : restores_ | std::views::values) restore.await(layer);
}

std::optional<Interval> GroupCache::await_all(const void* owner) {
  const auto found = restores_.find(owner);
  return found != restores_.end() ? std::optional(found->second.await_all()) : std::nullopt;
}

bool GroupCache::finish_restore(const void* owner, std::span<int64_t> loaded_bytes) {
  const auto found = restores_.find(owner);
  if (found == restores_.end()) return true;
  const std::vector<std::vector<BlockMove>>& moves = found->second.moves();
  bool whole = true;
  int64_t counted = 0;
  for (size_t tier = tiers_.size(); tier-- > 0;) {
    whole = whole && std::ranges::none_of(moves[tier], &BlockMove::failed);
    for (const BlockMove& move : moves[tier] | std::views::reverse) {
      if (whole) {
        level(level_above(tier)).publish(move.above, move.key);
        for (const size_t from : {level_above(tier), tier + 1}) {
          offer_below(from, move.key, move.tokens);
        }
      }
      if (move.failed) drop_damaged(tier, move.slot);
      level(tier + 1).unpin(move.slot);
    }
    const int64_t own = std::ssize(moves[tier]) - (tiers_[tier]->is_pool() ? counted : 0);
    counters_[tier].loaded += own;
    loaded_bytes[tier] += own * group_.slot_bytes();
    counted += own;
  }
  restores_.erase(found);
  return whole;
}

void GroupCache::drop_damaged(size_t tier, Slot slot) {
  level(tier + 1).forget(slot);
  tiers_[tier]->note_damage(slot);
  ++counters_[tier].damaged;
}

// Keeping.

// To the tiers that are right below that level.
void GroupCache::offer_below(size_t from_level, const BlockKey& key, const BlockTokens& tokens) {
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    if (level_above(tier) == from_level) writes_[tier].add(key, tokens);
  }
}

void GroupCache::touch(std::span<const BlockKey> keys) {
  for (size_t number = 0; number <= tiers_.size(); ++number) {
    std::vector<Slot> used;
    for (const BlockKey& key : keys | std::views::reverse) {
      if (const std::optional<Slot> slot = level(number).find(own_key(key))) {
        level(number).pin(*slot);
        level(number).set_cold(*slot, false);
        level(number).unpin(used.emplace_back(*slot));
      }
    }
    if (number > 0 && !used.empty()) tiers_[number - 1]->note_use(used);
  }
}

void GroupCache::finish_writes(size_t tier, bool wait) {
  writes_[tier].finish(
      wait, [&](const BlockMove& move) { offer_below(tier + 1, move.key, move.tokens); });
}

void GroupCache::sink(bool wait) {
  for (size_t tier = 0; tier < writes_.size(); ++tier) finish_writes(tier, wait);
  // The deepest first, so that it pins its blocks before newer ones from above can take their
  // slots.
  for (WriteBehind& writes : writes_ | std::views::reverse) writes.start();
}

}  // namespace headrace
