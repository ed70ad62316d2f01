// The part of the prefix cache that starts a sequence: finding its prefix, and restoring that.

#include "base/sizes.h"
#include "kv/prefix_cache.h"

namespace headrace {

PrefixCache::Admission PrefixCache::admit(BlockTable& table, const Demand& demand) {
  extend_keys(table, demand.tokens);
  if (!std::exchange(table.is_looked_up, true)) {
    for (GroupCache& group : groups_) group.look_up(table.keys, demand.tokens, table.kept);
  }
  // A state is of whole blocks, and cannot go back into one.
  const int64_t reusable = demand.reusable + (layout_.has_states() ? 0 : kBlockTokens - 1);
  Match found = match(table, demand, std::min(reusable / kBlockTokens, std::ssize(table.keys)),
                      std::vector<bool>(counters_.size()));
  if (found.is_promised) return Admission::kPromised;
  if (!make_room(demand, found)) return Admission::kNoRoom;
  table.branch = found.branch;
  keep_usable(table, demand, found);
  if (!make_room(demand, found)) return Admission::kNoRoom;
  hold(table, demand, found);
  return Admission::kAdmitted;
}

// A shorter prefix needs a missing block too, unless it ends before it. So each miss is a new end,
// until every group has all that it needs.
PrefixCache::Match PrefixCache::match(const BlockTable& table, const Demand& demand, int64_t blocks,
                                      const std::vector<bool>& passed_over) {
  Match found{
      .blocks = blocks, .branch = -1, .hits = {groups_.size(), std::vector<GroupCache::Hit>()}};
  for (size_t group = 0, agreed = 0; agreed < groups_.size();) {
    std::vector<GroupCache::Hit>& hits = found.hits[group];
    hits.clear();
    const int64_t position = std::min(found.blocks * kBlockTokens, demand.reusable);
    int64_t block = layout_.groups[group].first_needed(position);
    for (; block < found.blocks; ++block) {
      std::optional<GroupCache::Hit> hit =
          groups_[group].find(table.keys[block], tokens_of_block(demand.tokens, block));
      if (hit && hit->level == 0) {
        hits.push_back(std::move(*hit));
        continue;
      }
      const bool is_promised = promises_.contains(table.keys[block]);
      found.is_promised = found.is_promised || is_promised;
      if (!hit || is_promised || passed_over[hit->level - 1]) break;
      hits.push_back(std::move(*hit));
    }
    const bool is_whole = block >= found.blocks;
    if (!is_whole) {
      found.blocks = block;
      agreed = 0;
    }
    if (!is_whole && layout_.groups[group].kind != CacheGroup::Kind::kFull) continue;
    if (found.branch < 0) found.branch = found.blocks;
    ++agreed;
    group = (group + 1) % groups_.size();
  }
  return found;
}

// Leaves out the tiers that are slower than computing, and what fails its checks.
void PrefixCache::keep_usable(const BlockTable& table, const Demand& demand, Match& found) {
  std::vector<bool> passed_over(counters_.size());
  for (size_t tier = 0; tier < counters_.size() && !always_loads_; ++tier) {
    int64_t count = 0;
    for (const auto& hits : found.hits) {
      count += std::ranges::count(hits, tier + 1, &GroupCache::Hit::level);
    }
    if (count == 0 || choice_.loads_from(tier)) continue;
    passed_over[tier] = true;
    counters_[tier].passed_over += count;
    found = match(table, demand, found.blocks, passed_over);
  }
  for (size_t group = 0; group < groups_.size();) {
    const int64_t lacking =
        std::ssize(found.hits[group]) - groups_[group].count_usable(found.hits[group]);
    if (lacking > 0) found = match(table, demand, found.blocks - lacking, passed_over);
    group = lacking > 0 ? 0 : group + 1;
  }
}

// Beside those of its hits.
int64_t PrefixCache::fresh_slots(size_t group, const Demand& demand, const Match& found) const {
  if (group == paged_groups()) return 1;
  return std::min(ceil_div(std::ssize(demand.tokens), kBlockTokens) - found.blocks,
                  layout_.groups[group].most_needed() - std::ssize(found.hits[group]));
}

// Only slots that another sequence holds take nothing more of the pool.
bool PrefixCache::make_room(const Demand& demand, const Match& found) {
  for (size_t group = 0; group < groups_.size(); ++group) {
    const auto needs_slot = [&](const GroupCache::Hit& hit) {
      return hit.level > 0 || !groups_[group].pool().is_pinned(hit.move.slot);
    };
    const auto wanted = [&] {
      return std::ranges::count_if(found.hits[group], needs_slot) +
             fresh_slots(group, demand, found) +
             (demand.spare.size() > 0 ? demand.spare[group] : 0);
    };
    // Slots that a write holds look like those of a sequence, so they are counted again after the
    // wait.
    if (!groups_[group].make_room(wanted()) || groups_[group].pool().available() < wanted()) {
      return false;
    }
  }
  return true;
}

void PrefixCache::hold(BlockTable& table, const Demand& demand, const Match& found) {
  for (size_t group = 0; group < groups_.size(); ++group) {
    const std::vector<GroupCache::Hit>& hits = found.hits[group];
    const int64_t first = found.blocks - std::ssize(hits);
    std::vector<Slot> slots = groups_[group].claim(&table, hits, fresh_slots(group, demand, found));
    for (int64_t block = first; block < found.blocks; ++block) {
      if (hits[block - first].level > 0) ++promises_[table.loading.emplace_back(table.keys[block])];
    }
    if (group == paged_groups()) {
      table.origin = hits.empty() ? -1 : slots.front();
      table.state = slots.back();
    } else {
      slots.insert(slots.begin(), first, -1);
      table.groups.push_back({std::move(slots), first});
    }
  }
  table.full = found.blocks;
  table.resume_points = {found.blocks};
  table.promised = std::ssize(table.keys);
  for (int64_t block = table.full; block < table.promised; ++block) ++promises_[table.keys[block]];
  // In the order of the model, so that the first layer can be computed on while the others arrive.
  for (const CachePlace& place : layout_.places) {
    if (table.is_restoring() && place.group >= 0 && !place.is_borrowed) {
      groups_[place.group].start_layer(&table);
    }
  }
}

bool PrefixCache::finish_restore(BlockTable& table) {
  if (!table.is_restoring()) return true;
  Interval took{INFINITY, 0};
  std::vector<int64_t> bytes(counters_.size());
  bool whole = true;
  for (GroupCache& group : groups_) {
    const Interval own = group.await_all(&table).value_or(took);
    took = {std::min(took.start, own.start), std::max(took.end, own.end)};
    whole = group.finish_restore(&table, bytes) && whole;
  }
  for (const BlockKey& key : std::exchange(table.loading, {})) withdraw_promise(key);
  // Restores of one step share their time, which counts once. The deepest tier sets the pace.
  const double seconds = std::max(took.end - std::max(took.start, timed_until_), 0.0);
  timed_until_ = std::max(timed_until_, took.end);
  while (bytes.back() == 0) bytes.pop_back();
  const auto block_bytes = static_cast<double>(std::max(layout_.block_bytes(), kDiskPageBytes));
  choice_.note_load(bytes.size() - 1, static_cast<double>(bytes.back()) / block_bytes, seconds);
  counters_[bytes.size() - 1].seconds += seconds;
  return whole;
}

}  // namespace headrace
