#include "memory/page_table.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"

namespace headrace {
namespace {

constexpr std::array kSides = {Side::kHost, Side::kDevice};
constexpr int64_t kNever = INT64_MAX;

constexpr bool changes(Access access) {
  return access == Access::kWrite || access == Access::kUpdate;
}

// A part that is still being written home can be read meanwhile, but not changed.
bool has_arrived(const PageTable::Booking& booking) {
  const PageTable::Part& part = *booking.part;
  const bool follows = booking.follows_upload();
  if (changes(booking.access) && part.moving && !follows) return false;
  return booking.access == Access::kWrite || part.frame(booking.side).current ||
         (follows && !part.dropped);
}

}  // namespace

bool& PageTable::Part::current_at_home() {
  if (home == Home::kDevice) return frame(Side::kDevice).current;
  return home == Home::kRam ? frame(Side::kHost).current : file_current;
}

void PageTable::Part::drop() {
  for (Frame& room : frames) room.current = false;
  file_current = read_only;
  dropped = moving;
}

PageTable::PageTable(std::span<const Entry> entries, const Slots& slots, bool shared_memory,
                     Start start)
    : entries_(entries),
      shared_memory_(shared_memory),
      start_(std::move(start)),
      parts_(entries.size()) {
  for (size_t side = 0; side < slots.size(); ++side) {
    std::vector<int32_t> firsts{0};
    for (const SlotClass& group : slots[side]) {
      firsts.push_back(firsts.back() + static_cast<int32_t>(group.count));
    }
    owners_[side].resize(firsts.back());
    firsts.push_back(firsts.back());  // An entry that fits no class gets an empty range.
    for (const Entry& entry : entries) {
      const size_t index = slot_class_of(entry, slots[side]);
      slot_ranges_[side].emplace_back(firsts[index], firsts[index + 1]);
    }
  }
  for (EntryId id = 0; id < std::ssize(entries); ++id) reset(id, entries[id].first_parts().size());
}

// The caller's side.

void PageTable::check(const std::vector<Use>& group) const {
  std::set<std::pair<EntryId, int32_t>> seen;
  std::map<std::pair<Side, int32_t>, int32_t> needed;
  for (const Use& use : group) {
    const std::vector<Part>& parts = parts_.at(use.entry);
    const Entry& entry = entries_[use.entry];
    HEADRACE_CHECK(entry.home != Home::kNone && use.part >= 0 && use.part < std::ssize(parts),
                   "Pager: {} has no part {}", entry.name, use.part);
    HEADRACE_CHECK(seen.emplace(use.entry, use.part).second, "Pager: a group names {} twice",
                   entry.name);
    HEADRACE_CHECK(!parts[use.part].read_only || !changes(use.access), "Pager: {} is read-only",
                   entry.name);
    for (const Side side : kSides) {
      if (!needs_slot(entry.home, side_of(use), side)) continue;
      const auto [begin, end] = slot_ranges_[static_cast<size_t>(side)][use.entry];
      HEADRACE_CHECK(++needed[std::pair(side, begin)] <= end - begin,
                     "Pager: too few slots for the group that uses {}", entry.name);
    }
  }
}

void PageTable::schedule(std::span<const std::vector<Use>> groups) {
  for (const std::vector<Use>& group : groups) {
    const int64_t group_end = end_ + std::ssize(group);
    for (const Use& use : group) {
      Part& part = parts_[use.entry][use.part];
      bookings_.push_back({&part, use.access, side_of(use), end_++, group_end});
      (part.last != nullptr ? part.last->next : part.first) = &bookings_.back();
      part.last = &bookings_.back();
    }
  }
  advance_cursor();
}

PageTable::Group PageTable::front() const {
  HEADRACE_CHECK(!bookings_.empty(), "Pager: nothing is scheduled");
  const Booking& first = bookings_.front();
  return {bookings_.begin(), bookings_.begin() + (first.group_end - first.position)};
}

const PageTable::Booking* PageTable::late_use() const {
  for (const Booking& booking : front()) {
    if (booking.position >= cursor_ || !has_arrived(booking)) return &booking;
  }
  return nullptr;
}

// NOLINTNEXTLINE(readability-make-member-function-const): the parts are the table's own.
void PageTable::take() {
  for (const Booking& booking : front()) {
    Part& part = *booking.part;
    HEADRACE_CHECK(!part.leased, "Pager: the last lease has not ended");
    part.leased = true;
    if (changes(booking.access)) {
      part.drop();
      part.frame(booking.side).current = true;
    }
  }
}

void PageTable::release() {
  std::vector<Part*> released;
  const int64_t group_end = bookings_.front().group_end;
  for (; !bookings_.empty() && bookings_.front().position < group_end; bookings_.pop_front()) {
    const Booking& booking = bookings_.front();
    Part& part = *released.emplace_back(booking.part);
    part.leased = false;
    part.first = booking.next;
    if (part.first == nullptr) part.last = nullptr;
    if (booking.access == Access::kConsume) part.drop();
    unpin(booking);
  }
  // The cursor goes first: a part that it pins again need not be written home in between.
  advance_cursor();
  for (Part* part : released) move_if_needed(*part);
}

void PageTable::cancel() {
  const std::deque<Booking> cancelled = std::exchange(bookings_, {});
  for (const Booking& booking : cancelled) {
    booking.part->first = booking.part->last = nullptr;
    if (booking.position < cursor_) unpin(booking);
  }
  cursor_ = end_;
  for (const Booking& booking : cancelled) move_if_needed(*booking.part);
}

void PageTable::drop(EntryId id) {
  for (Part& part : parts_.at(id)) {
    HEADRACE_CHECK(part.first == nullptr, "Pager: {} is still scheduled", entries_[id].name);
    part.drop();
  }
}

bool PageTable::is_moving(EntryId id) const {
  return std::ranges::any_of(parts_.at(id), &Part::moving);
}

void PageTable::reset(EntryId id, size_t parts, bool read_only) {
  for (const Part& part : parts_[id]) {
    for (size_t side = 0; side < owners_.size(); ++side) {
      if (part.frames[side].slot != kNoSlot) owners_[side][part.frames[side].slot] = nullptr;
    }
  }
  parts_[id].clear();
  for (int32_t index = 0; std::cmp_less(index, parts); ++index) {
    parts_[id].push_back({id, index, entries_[id].home, read_only});
    parts_[id].back().drop();
  }
  advance_cursor();
}

void PageTable::fill(EntryId id) {
  for (Part& part : parts_.at(id)) part.current_at_home() = true;
}

bool PageTable::is_home(EntryId id) {
  return std::ranges::all_of(parts_.at(id), [](Part& part) { return part.current_at_home(); });
}

bool PageTable::is_in(EntryId id, Side side) const {
  return std::ranges::all_of(
      parts_.at(id), [&](const Part& part) { return part.frame(side_of({.side = side})).current; });
}

void PageTable::set_heat(EntryId id, double heat) {
  for (Part& part : parts_.at(id)) part.heat = heat;
}

bool PageTable::read_ahead(EntryId id) {
  Part& part = parts_.at(id).at(0);
  const Booking booking{.part = &part, .position = end_, .group_end = end_ + 1};
  if (is_memory(part.home) || !part.file_current || part.frame(Side::kHost).slot != kNoSlot ||
      part.moving || halted_ || !find_slot(booking, Side::kHost)) {
    return false;
  }
  part.moving = true;
  part.route = Route::kRead;
  start_(part);
  return true;
}

// The background's side.

void PageTable::finish(Part& part, bool succeeded) {
  const Route route = part.route;
  bool& filled = route == Route::kWrite
                     ? part.file_current
                     : part.frame(route == Route::kUpload ? Side::kDevice : Side::kHost).current;
  if (!std::exchange(part.dropped, false)) filled = succeeded;
  part.moving = false;
  move_if_needed(part);
  advance_cursor();
}

void PageTable::halt(const std::exception_ptr& error) {
  halted_ = true;
  if (!error_) error_ = error;
}

void PageTable::advance_cursor() {
  for (; cursor_ < end_;) {
    const Booking& booking = bookings_[cursor_ - bookings_.front().position];
    Part& part = *booking.part;
    const auto needs = [&](Side side) { return needs_slot(part.home, booking.side, side); };
    for (const Side side : kSides) {
      if (needs(side) && part.frame(side).slot == kNoSlot && !find_slot(booking, side)) return;
    }
    for (const Side side : kSides) part.frame(side).pins += needs(side) ? 1 : 0;
    ++cursor_;
    move_if_needed(part);
  }
}

void PageTable::unpin(const Booking& booking) {
  for (const Side side : kSides) {
    if (needs_slot(booking.part->home, booking.side, side)) --booking.part->frame(side).pins;
  }
}

bool PageTable::can_evict(Part& part, Side side) {
  if (part.frame(side).pins > 0 || part.moving) return false;
  if (side == Side::kHost) return part.current_at_home() || part.empty();
  return !part.frame(side).current || part.frame(Side::kHost).current || part.file_current;
}

bool PageTable::find_slot(const Booking& booking, Side side) {
  const auto next_use = [&](const Part& part) {
    const Booking* use = part.first;
    while (use != nullptr && (use->position < cursor_ || !needs_slot(part.home, use->side, side))) {
      use = use->next;
    }
    return use != nullptr ? use->position : kNever;
  };
  std::vector<Part*>& owners = owners_[static_cast<size_t>(side)];
  const auto [begin, end] = slot_ranges_[static_cast<size_t>(side)][booking.part->entry];
  int32_t best = kNoSlot;
  // What the booking's own group needs is never given up: it would only be fetched again.
  int64_t best_next_use = booking.group_end - 1;
  for (int32_t slot = begin; slot < end; ++slot) {
    Part* owner = owners[slot];
    if (owner != nullptr && !can_evict(*owner, side)) continue;
    const int64_t wanted = owner != nullptr ? next_use(*owner) : kNever;
    const bool costs_nothing = owner == nullptr || (owner->empty() && wanted >= booking.group_end);
    if (costs_nothing || wanted > best_next_use ||
        (wanted == kNever && owner->heat < owners[best]->heat)) {
      best = slot;
      best_next_use = wanted;
    }
    if (costs_nothing) break;
  }
  if (best == kNoSlot) return false;
  if (owners[best] != nullptr) owners[best]->frame(side) = {};
  owners[best] = booking.part;
  booking.part->frame(side) = {.slot = best};
  return true;
}

// Starts the one transfer that brings a part towards its next use, or else towards its home.
void PageTable::move_if_needed(Part& part) {
  if (part.moving || part.leased || halted_) return;
  const auto start = [&](Route route) {
    part.moving = true;
    part.route = route;
    start_(part);
  };
  const Frame& host = part.frame(Side::kHost);
  const Frame& device = part.frame(Side::kDevice);
  const Booking* use = part.first;
  if (use != nullptr && use->position < cursor_ && use->access != Access::kWrite &&
      !part.frame(use->side).current) {
    if (part.empty()) {
      halt(std::make_exception_ptr(
          Error(fmt::format("Pager: {} is read before it is written", entries_[part.entry].name))));
    } else if (host.current) {
      start(Route::kUpload);
    } else {
      start(device.current ? Route::kDownload : Route::kRead);
    }
  } else if (part.empty() || part.current_at_home()) {
    return;
  } else if (!host.current) {
    if (device.pins == 0) start(Route::kDownload);
  } else if (host.pins == 0) {
    start(part.home == Home::kDevice ? Route::kUpload : Route::kWrite);
  }
}

}  // namespace headrace
