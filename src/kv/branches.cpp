#include "kv/branches.h"

#include "base/sizes.h"

namespace headrace {

Branches::Branches(PrefixCache& cache, BlockTable& table, int64_t position, bool is_scratch)
    : cache_(cache), table_(table), root_position_(position), is_scratch_(is_scratch) {
  branches_.push_back({.end = position + 1});
  if (!is_scratch) places_.push_back({0, -1, position, table.state});
}

// NOLINTNEXTLINE(bugprone-exception-escape): it unpins only what it has pinned
Branches::~Branches() {
  for (const auto& [group, slot] : taken_) cache_.groups_[group].pool().unpin(slot);
  std::ranges::copy(states_, std::back_inserter(cache_.draft_states_));
}

std::vector<Slot>& Branches::slots_of(int32_t branch, size_t group) {
  return branch == 0 ? table_.groups[group].slots : branches_[branch].slots[group];
}

const std::vector<Slot>& Branches::slots_of(int32_t branch, size_t group) const {
  return branch == 0 ? table_.groups[group].slots : branches_[branch].slots[group];
}

// Cached blocks give way to forks, but never all of them.
bool Branches::take_block(Branch& branch, int64_t block) {
  for (size_t group = 0; group < branch.slots.size(); ++group) {
    BlockIndex& pool = cache_.groups_[group].pool();
    if (pool.free_slots() == 0 && pool.available() <= std::ssize(taken_)) return false;
  }
  for (size_t group = 0; group < branch.slots.size(); ++group) {
    branch.slots[group].resize(block);
    branch.slots[group].push_back(cache_.groups_[group].pool().take(1)[0]);
    taken_.emplace_back(group, branch.slots[group].back());
  }
  return true;
}

bool Branches::extend(int32_t branch) {
  const int64_t position = branches_[branch].end;
  if (branch == 0) return cache_.reach(table_, position + 1) > position;
  return position % kBlockTokens > 0 || take_block(branches_[branch], position / kBlockTokens);
}

bool Branches::fork(int32_t from, int64_t position) {
  Branch branch{.start = position};
  for (size_t group = 0; group < table_.groups.size(); ++group) {
    const std::vector<Slot>& slots = branch.slots.emplace_back(slots_of(from, group));
    if (position % kBlockTokens > 0) branch.lenders.push_back(slots[position / kBlockTokens]);
  }
  if (!take_block(branch, position / kBlockTokens)) return false;
  branches_.push_back(std::move(branch));
  return true;
}

bool Branches::add(int32_t node, int32_t parent) {
  if (parent >= 0 && !has(parent)) return false;
  Place place = parent >= 0 ? places_[parent] : Place{0, -1, root_position_ - 1};
  place.parent = parent;
  const bool is_first_child = ++place.position == branches_[place.branch].end;
  // Scratch is never kept, so its nodes share one state.
  const bool takes_state = cache_.layout().has_states() && (parent < 0 || !is_scratch_);
  if (cache_.layout().has_states() && parent >= 0 && !is_first_child) return false;
  if (takes_state && cache_.draft_states_.empty()) return false;
  if (!(is_first_child ? extend(place.branch) : fork(place.branch, place.position))) return false;
  if (!is_first_child) place.branch = static_cast<int32_t>(branches_.size()) - 1;
  branches_[place.branch].end = place.position + 1;
  if (takes_state) {
    place.state = states_.emplace_back(cache_.draft_states_.back());
    cache_.draft_states_.pop_back();
  }
  places_.resize(std::max<size_t>(places_.size(), node + 1));
  places_[node] = place;
  return true;
}

void Branches::append(std::span<const int32_t> nodes, bool follows_root, CachedTokens& rows) const {
  std::optional<int32_t> last = follows_root ? std::optional(0) : std::nullopt;
  for (const int32_t node : nodes) {
    const Place& place = places_[node];
    const Branch& branch = branches_[place.branch];
    const bool joins = last == place.parent && places_[place.parent].branch == place.branch;
    const bool borrows = place.position == branch.start && !branch.lenders.empty();
    for (size_t group = 0; group < table_.groups.size(); ++group) {
      if (!joins) {
        rows.runs[group].push_back({slots_of(place.branch, group), place.position, 0, 0,
                                    borrows ? branch.lenders[group] : -1});
      }
      ++rows.runs[group].back().tokens;
    }
    last = node;
    if (!cache_.layout().has_states()) continue;
    if (!joins) {
      const Slot before = table_.route(root_position_, 1).from;
      rows.routes.push_back({place.parent >= 0 ? places_[place.parent].state : before});
    }
    std::vector<StateRoute::Stop>& stops = rows.routes.back().stops;
    stops.push_back({stops.empty() ? 1 : stops.back().tokens + 1, place.state});
  }
}

void Branches::adopt_blocks(const Place& last) {
  const int64_t end = last.position / kBlockTokens + 1;
  for (size_t group = 0; group < table_.groups.size(); ++group) {
    BlockIndex& pool = cache_.groups_[group].pool();
    const std::vector<Slot> kept = slots_of(last.branch, group);
    std::vector<Slot>& own = table_.groups[group].slots;
    const int64_t first = root_position_ / kBlockTokens;
    for (int64_t block = first; block < end; ++block) pool.pin(kept[block]);
    for (; std::ssize(own) > first; own.pop_back()) pool.unpin(own.back());
    own.insert(own.end(), kept.begin() + first, kept.begin() + end);
  }
}

// Each state that is wanted trades its slot for one that was set aside for it. Returns that of the
// node, if a snapshot has taken it.
Slot Branches::adopt_states(int32_t node) {
  Slot snapshot_of_last = -1;
  for (int32_t at = node; at > 0; at = places_[at].parent) {
    Slot& own = *std::ranges::find(states_, places_[at].state);
    const auto snapshot = std::ranges::find_if(table_.snapshots, [&](const auto& other) {
      return other.blocks * kBlockTokens == places_[at].position + 1;
    });
    if (snapshot != table_.snapshots.end()) {
      if (at == node) snapshot_of_last = own;
      std::swap(snapshot->slot, own);
    } else if (at == node) {
      std::swap(table_.state, own);
    }
  }
  return snapshot_of_last;
}

void Branches::keep(int32_t node, std::span<const TokenId> computed) {
  adopt_blocks(places_[node]);
  const Slot origin = cache_.layout().has_states() ? adopt_states(node) : -1;
  if (origin >= 0) cache_.states().pool().pin(origin);
  cache_.end_step(table_, computed);
  table_.origin = origin;
}

}  // namespace headrace
