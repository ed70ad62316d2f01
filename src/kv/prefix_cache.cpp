#include "kv/prefix_cache.h"

#include <algorithm>
#include <ranges>

namespace headrace {
namespace {

constexpr int64_t kMostWritingBytes = 256 * kMiB;

}  // namespace

BlockTokens PrefixCache::tokens_of_block(std::span<const TokenId> tokens, int64_t block) {
  BlockTokens own;
  std::ranges::copy(tokens.subspan(block * kBlockTokens, kBlockTokens), own.begin());
  return own;
}

void PrefixCache::extend_keys(BlockTable& table, std::span<const TokenId> tokens) {
  for (int64_t block = std::ssize(table.keys); block < std::ssize(tokens) / kBlockTokens; ++block) {
    table.keys.push_back(
        next_key(block == 0 ? table.root : table.keys.back(), tokens_of_block(tokens, block)));
  }
}

PrefixCache::PrefixCache(int64_t slots, const CacheLayout& layout,
                         std::vector<std::unique_ptr<Tier>> tiers, bool always_loads)
    : layout_(layout),
      always_loads_(always_loads),
      pool_(slots),
      tiers_(std::move(tiers)),
      counters_(tiers_.size()),
      choice_(tiers_.size()) {
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    writes_.emplace_back(level(level_above(tier)), *tiers_[tier],
                         ceil_div(kMostWritingBytes, layout.block_bytes()));
  }
}

size_t PrefixCache::level_above(size_t tier) const {
  while (tier > 0 && !tiers_[tier - 1]->is_pool()) --tier;
  return tier;
}

// To the tiers that are right below that level.
void PrefixCache::offer(size_t from_level, const BlockKey& key, const BlockTokens& tokens) {
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    if (level_above(tier) == from_level) writes_[tier].add(key, tokens);
  }
}

// Admission.

// A shared tier may have lost what this cache still holds, and gets that again.
void PrefixCache::look_up(BlockTable& table, std::span<const TokenId> tokens, int64_t sought) {
  if (std::exchange(table.is_looked_up, true)) return;
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    if (!tiers_[tier]->is_shared()) continue;
    tiers_[tier]->look_up(table.keys);
    if (has_states()) look_up_state(*tiers_[tier], table, sought);
    for (int64_t block = 0; block < std::min(std::ssize(table.keys), table.kept); ++block) {
      if (!level(level_above(tier)).find(table.keys[block])) continue;
      writes_[tier].add(table.keys[block], tokens_of_block(tokens, block));
    }
  }
}

PrefixCache::Admission PrefixCache::admit(BlockTable& table, const Demand& demand) {
  extend_keys(table, demand.tokens);
  // A state is of whole blocks, and cannot go back into one.
  const int64_t reusable = demand.reusable + (has_states() ? 0 : kBlockTokens - 1);
  const int64_t sought = std::min(reusable / kBlockTokens, std::ssize(table.keys));
  look_up(table, demand.tokens, sought);
  std::vector<Hit> hits = find_hits(table, demand.tokens, sought);
  const int64_t found = std::ssize(hits);
  if (has_states()) end_at_state(hits);
  if ((found < sought && promises_.contains(table.keys[found])) ||
      (blocks_in(hits) < found && promises_.contains(table.keys[found - 1]))) {
    return Admission::kPromised;
  }
  // Only blocks that another sequence holds take nothing more of the pool. Those that a write holds
  // look the same, so the room is counted again once they are pinned.
  const int64_t blocks = ceil_div(std::ssize(demand.tokens), kBlockTokens);
  const auto is_held = [&](const Hit& hit) {
    return hit.level == 0 && pool_.is_pinned(hit.move.slot);
  };
  const auto all = [&] { return blocks + layout_.state_blocks * (hits.empty() ? 1 : 2); };
  const auto wanted = [&] { return all() - std::ranges::count_if(hits, is_held) + demand.spare; };
  if (!make_room(wanted())) return Admission::kNoRoom;
  keep_usable(hits);
  if (!make_room(wanted()) || pool_.available() < wanted()) return Admission::kNoRoom;

  for (const Hit& hit : hits) level(hit.level).pin(hit.move.slot);
  const std::vector<Slot> fresh = pool_.take(all() - std::ranges::count(hits, 0, &Hit::level));
  auto next = fresh.begin();
  std::vector<Slot> of_hits(hits.size());
  for (size_t i = 0; i < hits.size(); ++i) {
    of_hits[i] = hits[i].level == 0 ? hits[i].move.slot : *next++;
  }
  table.full = blocks_in(hits);
  table.slots.assign(of_hits.begin(), of_hits.begin() + table.full);
  table.origin.assign(of_hits.begin() + table.full, of_hits.end());
  table.state.assign(next, next + layout_.state_blocks);
  table.slots.insert(table.slots.end(), next + layout_.state_blocks, fresh.end());
  table.branch = found;
  if (!table.origin.empty()) table.states_used = {table.full};
  table.promised = std::ssize(table.keys);
  for (int64_t block = table.full; block < table.promised; ++block) ++promises_[table.keys[block]];
  start_restore(table, std::move(hits), std::move(of_hits));
  return Admission::kAdmitted;
}

std::optional<PrefixCache::Hit> PrefixCache::find_hit(const BlockKey& key,
                                                      const BlockTokens& tokens, size_t deepest) {
  for (size_t number = 0; number <= deepest; ++number) {
    if (const std::optional<Slot> slot = level(number).find(key)) {
      return Hit{number, {key, tokens, *slot}};
    }
  }
  return std::nullopt;
}

// Up to the first block that is nowhere, or that another block table is loading.
std::vector<PrefixCache::Hit> PrefixCache::find_hits(const BlockTable& table,
                                                     std::span<const TokenId> tokens,
                                                     int64_t blocks) {
  std::vector<Hit> hits;
  for (int64_t block = 0; block < blocks; ++block) {
    const BlockKey& key = table.keys[block];
    const std::optional<Hit> hit =
        find_hit(key, tokens_of_block(tokens, block), promises_.contains(key) ? 0 : tiers_.size());
    if (!hit) break;
    hits.push_back(*hit);
  }
  return hits;
}

// The others are the pieces of a state.
int64_t PrefixCache::blocks_in(const std::vector<Hit>& hits) const {
  return hits.empty() ? 0 : std::ssize(hits) - layout_.state_blocks;
}

// Once any is left out, they must end at an earlier state.
void PrefixCache::keep_usable(std::vector<Hit>& hits) {
  for (size_t count = 0; count != hits.size();) {
    count = hits.size();
    keep_worthwhile(hits);
    if (!has_states() || hits.size() == count) return;
    hits.resize(std::min<size_t>(hits.size(), count - layout_.state_blocks - 1));
    end_at_state(hits);
  }
}

void PrefixCache::keep_worthwhile(std::vector<Hit>& hits) {
  const auto cut_at = [&](size_t block) { hits.resize(std::min(block, hits.size())); };
  for (size_t tier = tiers_.size(); tier-- > 0;) {
    const auto is_here = [&](const Hit& hit) { return hit.level == tier + 1; };
    const auto first = std::ranges::find_if(hits, is_here);
    if (first != hits.end() && !always_loads_ && !choice_.loads_from(tier)) {
      counters_[tier].passed_over += std::ranges::count_if(hits, is_here);
      cut_at(first - hits.begin());
    }
    // A block from further down needs a slot here on its way, and one from here keeps its own.
    int64_t room = tiers_[tier]->is_pool() && tier + 1 < tiers_.size() ? level(tier + 1).available()
                                                                       : INT64_MAX;
    for (size_t block = 0; block < hits.size(); ++block) {
      BlockMove& move = hits[block].move;
      if (is_here(hits[block]) && !tiers_[tier]->vouch(move)) {
        level(tier + 1).pin(move.slot);
        drop_damaged(tier, move.slot);
        level(tier + 1).unpin(move.slot);
        cut_at(block);
      } else if (hits[block].level > tier && --room < 0) {
        cut_at(block);
      }
    }
  }
}

bool PrefixCache::make_room(int64_t slots) {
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

bool PrefixCache::grow(BlockTable& table, int64_t tokens) {
  const int64_t more = ceil_div(tokens, kBlockTokens) - std::ssize(table.slots);
  if (more <= 0) return true;
  if (!make_room(more)) return false;
  std::ranges::copy(pool_.take(more), std::back_inserter(table.slots));
  return true;
}

// Restoring.

void PrefixCache::start_restore(BlockTable& table, std::vector<Hit> hits, std::vector<Slot> above) {
  std::vector<std::vector<BlockMove>> moves(tiers_.size());
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    const auto passes = [&](const Hit& hit) {
      return hit.level > tier + 1 && tiers_[tier]->is_pool();
    };
    const std::vector<Slot> fresh = level(tier + 1).take(std::ranges::count_if(hits, passes));
    auto next = fresh.begin();
    for (size_t block = 0; block < hits.size(); ++block) {
      if (hits[block].level != tier + 1 && !passes(hits[block])) continue;
      BlockMove& move = moves[tier].emplace_back(hits[block].move);
      if (passes(hits[block])) move.slot = *next++;
      move.above = std::exchange(above[block], move.slot);
      if (level_above(tier) == 0) ++promises_[move.key];
    }
  }
  if (std::ranges::all_of(moves, &std::vector<BlockMove>::empty)) return;
  restores_.try_emplace(&table, tiers_, std::move(moves), layout_.layers);
}

void PrefixCache::await(int64_t layer) {
  for (Restore& restore : restores_ | std::views::values) restore.await(layer);
}

bool PrefixCache::finish_restore(BlockTable& table) {
  const auto found = restores_.find(&table);
  if (found == restores_.end()) return true;
  // Restores of one step share their time, which counts once.
  const Interval took = found->second.await_all();
  const double seconds = std::max(took.end - std::max(took.start, timed_until_), 0.0);
  timed_until_ = std::max(timed_until_, took.end);
  const std::vector<std::vector<BlockMove>>& moves = found->second.moves();
  bool whole = true;
  int64_t counted = 0;
  for (size_t tier = tiers_.size(); tier-- > 0;) {
    whole = whole && std::ranges::none_of(moves[tier], &BlockMove::failed);
    for (const BlockMove& move : moves[tier] | std::views::reverse) {
      if (whole) {
        level(level_above(tier)).publish(move.above, move.key);
        for (const size_t from : {level_above(tier), tier + 1}) offer(from, move.key, move.tokens);
      }
      if (move.failed) drop_damaged(tier, move.slot);
      level(tier + 1).unpin(move.slot);
      if (level_above(tier) == 0 && --promises_[move.key] == 0) promises_.erase(move.key);
    }
    const int64_t own = std::ssize(moves[tier]) - (tiers_[tier]->is_pool() ? counted : 0);
    // The deepest tier sets the pace.
    if (own > 0 && counted == 0) {
      choice_.note_load(tier, static_cast<double>(own), seconds);
      counters_[tier].seconds += seconds;
    }
    counters_[tier].blocks += own;
    counted += own;
  }
  restores_.erase(found);
  return whole;
}

void PrefixCache::drop_damaged(size_t tier, Slot slot) {
  level(tier + 1).forget(slot);
  tiers_[tier]->note_damage(slot);
  ++counters_[tier].damaged;
}

// Giving back.

void PrefixCache::withdraw_promises(BlockTable& table, int64_t end) {
  for (; table.full < end; ++table.full) {
    if (table.full >= table.promised) continue;
    if (--promises_[table.keys[table.full]] == 0) promises_.erase(table.keys[table.full]);
  }
}

void PrefixCache::publish(BlockTable& table, std::span<const TokenId> computed) {
  extend_keys(table, computed);
  const int64_t end = std::ssize(computed) / kBlockTokens;
  for (int64_t block = table.full; block < end; ++block) {
    pool_.publish(table.slots[block], table.keys[block]);
    if (block < table.kept) offer(0, table.keys[block], tokens_of_block(computed, block));
  }
  withdraw_promises(table, end);
  publish_snapshots(table);
}

void PrefixCache::expire(const BlockTable& table) {
  for (const Slot slot : table.slots | std::views::drop(table.kept)) pool_.expire(slot);
}

void PrefixCache::release(BlockTable& table) {
  finish_restore(table);
  // A state is no use without its blocks, so it gives way before them.
  std::vector<BlockKey> keys = release_states(table);
  keys.insert(keys.end(), table.keys.rend() - table.full, table.keys.rend());
  for (const Slot slot : table.slots | std::views::reverse) pool_.unpin(slot);
  for (size_t number = 0; number <= tiers_.size(); ++number) {
    std::vector<Slot> used;
    for (const BlockKey& key : keys) {
      if (const std::optional<Slot> slot = level(number).find(key)) {
        level(number).pin(*slot);
        level(number).unpin(used.emplace_back(*slot));
      }
    }
    if (number > 0 && !used.empty()) tiers_[number - 1]->note_use(used);
  }
  withdraw_promises(table, table.promised);
  table.slots.clear();
  table.full = table.promised = 0;
}

void PrefixCache::finish_writes(size_t tier, bool wait) {
  writes_[tier].finish(wait,
                       [&](const BlockMove& move) { offer(tier + 1, move.key, move.tokens); });
}

void PrefixCache::sink(bool wait) {
  for (size_t tier = 0; tier < writes_.size(); ++tier) finish_writes(tier, wait);
  // The deepest first, so that it pins its blocks before newer ones from above can take their
  // slots.
  for (WriteBehind& writes : writes_ | std::views::reverse) writes.start();
}

bool PrefixCache::is_sinking() const {
  return !std::ranges::all_of(writes_, &WriteBehind::is_idle);
}

void PrefixCache::note_prefill(int64_t tokens, double seconds) {
  choice_.note_compute(static_cast<double>(tokens) / kBlockTokens, seconds);
}

Json PrefixCache::statistics() const {
  Json tiers = Json::object();
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    const Counters& counters = counters_[tier];
    tiers[tiers_[tier]->name()] = {{"blocks", tiers_[tier]->index().keyed()},
                                   {"loaded_bytes", counters.blocks * layout_.block_bytes()},
                                   {"load_seconds", counters.seconds},
                                   {"damaged_blocks", counters.damaged},
                                   {"recomputed_blocks", counters.passed_over},
                                   {"trouble", tiers_[tier]->trouble()}};
  }
  return {{"blocks", pool_.slots()},
          {"blocks_in_use", pool_.slots() - pool_.available()},
          {"is_writing", is_sinking()},
          {"tiers", tiers}};
}

}  // namespace headrace
