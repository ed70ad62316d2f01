#include "kv/prefix_cache.h"

#include <ranges>

#include "base/sizes.h"

namespace headrace {
namespace {

constexpr int64_t kMostWritingBytes = 256 * kMiB;

}  // namespace

void extend_keys(BlockTable& table, std::span<const TokenId> tokens) {
  for (int64_t block = std::ssize(table.keys); block < std::ssize(tokens) / kBlockTokens; ++block) {
    BlockKey previous = block == 0 ? table.root : table.keys.back();
    for (const auto& [start, medium] : table.media) {
      if (start == block) previous = with_medium(previous, medium);
    }
    table.keys.push_back(next_key(previous, tokens_of_block(tokens, block)));
  }
}

PrefixCache::PrefixCache(const CacheLayout& layout, const CacheSize& size, std::vector<Tiers> tiers,
                         int64_t step_tokens, bool always_loads)
    : layout_(layout),
      always_loads_(always_loads),
      counters_(tiers.at(0).size()),
      choice_(tiers[0].size()) {
  for (size_t index = 0; index < tiers.size(); ++index) {
    const CacheGroup& group = layout.groups[index];
    // A window's slots are soon used again, so all that a step has filled are taken in hand.
    const int64_t filled =
        group.kind == CacheGroup::Kind::kWindow ? ceil_div(step_tokens, kBlockTokens) : 0;
    groups_.emplace_back(group, size.of(group), std::move(tiers[index]),
                         std::max(ceil_div(kMostWritingBytes, group.slot_bytes()), filled));
  }
  if (layout.has_states()) draft_states_ = states().pool().take(size.draft_states);
}

bool PrefixCache::use_blocks(int64_t slots) {
  groups_[0].pool().grow(slots);
  return groups_[0].pool().shrink(slots);
}

// Growing.

bool PrefixCache::grow(BlockTable& table, int64_t tokens) {
  const SlotCounts more = slots_to_come(table, tokens, tokens);
  for (size_t group = 0; group < paged_groups(); ++group) {
    if (!groups_[group].make_room(more[group])) return false;
    std::ranges::copy(groups_[group].pool().take(more[group]),
                      std::back_inserter(table.groups[group].slots));
  }
  return true;
}

PrefixCache::SlotCounts PrefixCache::slots_to_come(const BlockTable& table, int64_t tokens,
                                                   int64_t later) const {
  SlotCounts counts(groups_.size());
  for (size_t group = 0; group < paged_groups(); ++group) {
    const int64_t first = table.groups.empty() ? 0 : table.groups[group].first;
    const auto end_for = [&](int64_t count) {
      return std::min(ceil_div(count, kBlockTokens), first + layout_.groups[group].most_needed());
    };
    const int64_t end =
        table.groups.empty() ? end_for(tokens) : std::ssize(table.groups[group].slots);
    counts[group] = std::max<int64_t>(end_for(later) - end, 0);
  }
  return counts;
}

int64_t PrefixCache::reach(BlockTable& table, int64_t end) {
  for (size_t group = 0; group < paged_groups(); ++group) {
    std::vector<Slot>& slots = table.groups[group].slots;
    int64_t more = ceil_div(end, kBlockTokens) - std::ssize(slots);
    while (more > 0 && !groups_[group].make_room(more)) --more;
    if (more > 0) std::ranges::copy(groups_[group].pool().take(more), std::back_inserter(slots));
    end = std::min(end, std::ssize(slots) * kBlockTokens);
  }
  return end;
}

void PrefixCache::add_resume_point(BlockTable& table, std::span<const TokenId> tokens,
                                   int64_t blocks, ResumePoint kind) {
  extend_keys(table, tokens);
  if (kind == ResumePoint::kLikely) table.resume_points.push_back(blocks);
  const auto place =
      std::ranges::lower_bound(table.snapshots, blocks, {}, &BlockTable::Snapshot::blocks);
  if (!layout_.has_states() || (place != table.snapshots.end() && place->blocks == blocks)) return;
  if (states().pool().find(states().own_key(table.keys[blocks - 1]))) {
    states().touch({&table.keys[blocks - 1], 1});
  } else if (states().make_room(1)) {
    table.snapshots.insert(
        place, {blocks, tokens_of_block(tokens, blocks - 1), kind, states().pool().take(1)[0]});
  }
}

// Sharing.

void PrefixCache::withdraw_promise(const BlockKey& key) {
  if (--promises_[key] == 0) promises_.erase(key);
}

void PrefixCache::withdraw_promises(BlockTable& table, int64_t end) {
  for (; table.full < end; ++table.full) {
    if (table.full < table.promised) withdraw_promise(table.keys[table.full]);
  }
}

void PrefixCache::publish(BlockTable& table, std::span<const TokenId> computed) {
  extend_keys(table, computed);
  const int64_t end = std::ssize(computed) / kBlockTokens;
  for (size_t group = 0; group < paged_groups(); ++group) {
    GroupCache& own = groups_[group];
    for (int64_t block = table.full; block < end; ++block) {
      own.pool().publish(table.groups[group].slots[block], own.own_key(table.keys[block]));
      if (block < table.kept) own.offer(table.keys[block], tokens_of_block(computed, block));
    }
  }
  withdraw_promises(table, end);
}

void PrefixCache::end_step(BlockTable& table, std::span<const TokenId> computed) {
  publish(table, computed);
  for (size_t group = 0; group < paged_groups(); ++group) slide(table, group, std::ssize(computed));
  publish_snapshots(table);
}

// It keeps what the end of its last full block needs, as that is where a chat goes on.
void PrefixCache::slide(BlockTable& table, size_t group, int64_t position) {
  const CacheGroup& rule = layout_.groups[group];
  BlockIndex& pool = groups_[group].pool();
  auto& [slots, first] = table.groups[group];
  for (const int64_t end = rule.first_needed(round_down(position, kBlockTokens)); first < end;
       ++first) {
    const auto needs_it = [&, block = first](int64_t point) {
      return rule.first_needed(point * kBlockTokens) <= block && block < point;
    };
    const Slot slot = std::exchange(slots[first], -1);
    pool.set_cold(slot, std::ranges::none_of(table.resume_points, needs_it));
    if (first >= table.kept) pool.expire(slot);
    pool.unpin(slot);
  }
}

void PrefixCache::publish_snapshots(BlockTable& table) {
  for (const BlockTable::Snapshot& snapshot : table.snapshots) {
    const BlockKey& key = table.keys[snapshot.blocks - 1];
    states().pool().publish(snapshot.slot, states().own_key(key));
    states().pool().set_cold(snapshot.slot, snapshot.kind == ResumePoint::kPeriodic);
    if (const auto older = std::exchange(table.passing, std::nullopt)) {
      states().pool().drop(states().own_key(table.keys[older->blocks - 1]));
    }
    snapshot.kind == ResumePoint::kPassing ? void(table.passing = snapshot)
                                           : states().offer(key, snapshot.tokens);
  }
  drop_snapshots(table);
}

// Giving back.

// What only one step needs.
void PrefixCache::drop_snapshots(BlockTable& table) {
  if (table.origin >= 0) states().pool().unpin(std::exchange(table.origin, -1));
  for (const BlockTable::Snapshot& snapshot : std::exchange(table.snapshots, {})) {
    states().pool().unpin(snapshot.slot);
  }
}

bool PrefixCache::truncate(BlockTable& table, int64_t position) {
  const int64_t blocks = position / kBlockTokens;
  if (table.groups.empty() || layout_.has_states() || blocks < std::ssize(table.keys)) {
    release(table);
    table.keys.resize(std::min<size_t>(table.keys.size(), blocks));
    return false;
  }
  for (size_t group = 0; group < paged_groups(); ++group) {
    std::vector<Slot>& slots = table.groups[group].slots;
    for (; std::ssize(slots) > blocks + 1; slots.pop_back()) {
      groups_[group].pool().unpin(slots.back());
    }
  }
  return true;
}

void PrefixCache::expire(const BlockTable& table) {
  for (size_t group = 0; group < table.groups.size(); ++group) {
    const auto& [slots, first] = table.groups[group];
    for (const Slot slot : slots | std::views::drop(std::max(first, table.kept))) {
      groups_[group].pool().expire(slot);
    }
  }
}

void PrefixCache::release(BlockTable& table) {
  finish_restore(table);
  drop_snapshots(table);
  if (table.state >= 0) states().pool().unpin(std::exchange(table.state, -1));
  if (const auto last = std::exchange(table.passing, std::nullopt)) {
    states().offer(table.keys[last->blocks - 1], last->tokens);
  }
  for (size_t group = 0; group < table.groups.size(); ++group) {
    const auto& [slots, first] = table.groups[group];
    for (const Slot slot : slots | std::views::drop(first) | std::views::reverse) {
      groups_[group].pool().unpin(slot);
    }
  }
  // The earliest are touched last.
  table.resume_points.push_back(table.full);
  std::ranges::sort(table.resume_points, std::greater());
  for (GroupCache& group : groups_) {
    int64_t touched = table.full;
    for (const int64_t point : table.resume_points) {
      const int64_t end = std::min(point, touched);
      touched = std::min(group.group().first_needed(point * kBlockTokens), end);
      group.touch(std::span(table.keys).subspan(touched, end - touched));
    }
  }
  withdraw_promises(table, table.promised);
  table.groups.clear();
  table.resume_points.clear();
  table.full = table.promised = 0;
}

void PrefixCache::sink(bool wait) {
  for (GroupCache& group : groups_) group.sink(wait);
}

void PrefixCache::note_prefill(int64_t tokens, double seconds) {
  choice_.note_compute(static_cast<double>(tokens) / kBlockTokens, seconds);
}

// The pool's figures are those of its fullest group, and a tier's are sums over the groups.
Json PrefixCache::statistics() const {
  Json tiers = Json::object();
  for (size_t tier = 0; tier < counters_.size(); ++tier) {
    Json& figures = tiers[groups_[0].tiers()[tier]->name()];
    if (figures.is_null()) figures = {{"trouble", ""}};
    const auto add = [&](const char* key, auto value) {
      figures[key] = figures.value(key, decltype(value){}) + value;
    };
    add("load_seconds", counters_[tier].seconds);
    add("recomputed_blocks", counters_[tier].passed_over);
    for (const GroupCache& group : groups_) {
      Tier& own = *group.tiers()[tier];
      add("blocks", own.is_read_only() ? 0 : own.index().keyed());
      add("loaded_bytes", group.counters(tier).loaded * group.group().slot_bytes());
      add("damaged_blocks", group.counters(tier).damaged);
      if (figures["trouble"].get_ref<std::string&>().empty()) figures["trouble"] = own.trouble();
    }
  }
  const auto slots_of = [&](const GroupCache& group) {
    return group.pool().slots() - (&group == &groups_.back() ? std::ssize(draft_states_) : 0);
  };
  const auto available_share = [&](const GroupCache& group) {
    return static_cast<double>(group.pool().available()) / static_cast<double>(slots_of(group));
  };
  const GroupCache& fullest = *std::ranges::min_element(groups_, {}, available_share);
  return {{"blocks", slots_of(fullest)},
          {"blocks_in_use", slots_of(fullest) - fullest.pool().available()},
          {"is_writing", is_sinking()},
          {"tiers", tiers}};
}

}  // namespace headrace
