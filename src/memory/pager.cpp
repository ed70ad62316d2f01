#include "memory/pager.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "base/system.h"
#include "base/trace.h"

namespace headrace {
namespace {

constexpr std::array kSides = {Side::kHost, Side::kDevice};
constexpr int64_t kNever = INT64_MAX;

constexpr bool changes(Access access) {
  return access == Access::kWrite || access == Access::kUpdate;
}

}  // namespace

Lease::~Lease() { pager_.release(); }

bool Pager::Part::home_is_current() const {
  if (place.file != nullptr) return file_current;
  return frames[entry->home == Home::kDevice ? 1 : 0].current;
}

void Pager::Part::drop() {
  for (Frame& room : frames) room.current = false;
  file_current = entry->home == Home::kSource;
  dropped = moving;
}

Pager::Pager(Store& store, Device& device, DiskQueue& disk)
    : store_(store), device_(device), disk_(disk), parts_(store.entries().size()) {
  for (EntryId id = 0; id < std::ssize(parts_); ++id) reset_parts(id);
  for (const Side side : kSides) {
    for (const Store::SlotBuffers& group : store.slots(side)) {
      std::vector<Slot>& slots = slots_[static_cast<size_t>(side)].emplace_back();
      for (std::byte* data : group.buffers) slots.push_back({.data = data});
    }
  }
}

Pager::~Pager() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.wait(lock, [this] { return transfers_ == 0; });
  if (const EventPtr end = device_.record()) end->wait();
}

Pager::Counters Pager::counters() const {
  const std::scoped_lock lock(mutex_);
  return counters_;
}

// The caller's side.

void Pager::schedule(std::span<const std::vector<Use>> groups) {
  const std::scoped_lock lock(mutex_);
  for (const std::vector<Use>& group : groups) check_group(group);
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

Lease Pager::next() {
  std::unique_lock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  HEADRACE_CHECK(!bookings_.empty(), "Pager::next: nothing is scheduled");
  HEADRACE_CHECK(!bookings_.front().part->leased, "Pager::next: the last lease has not ended");
  const int64_t group_end = bookings_.front().group_end;
  const auto group = std::ranges::subrange(
      bookings_.begin(), bookings_.begin() + (group_end - bookings_.front().position));
  const auto ready = [&] {
    return error_ || (cursor_ >= group_end && std::ranges::all_of(group, has_arrived));
  };
  if (!ready()) {
    const double start_seconds = now_seconds();
    const auto late = std::ranges::find_if(group, [&](const Booking& booking) {
      return booking.position >= cursor_ || !has_arrived(booking);
    });
    changed_.wait(lock, ready);
    counters_.wait_seconds += now_seconds() - start_seconds;
    trace_span(Track::kWait, late->part->entry->name, start_seconds);
  }
  if (error_) std::rethrow_exception(error_);

  std::vector<std::span<std::byte>> buffers;
  for (const Booking& booking : group) {
    Part& part = *booking.part;
    Frame& frame = part.frame(booking.side);
    part.leased = true;
    if (changes(booking.access)) {
      part.drop();
      frame.current = true;
    }
    buffers.emplace_back(frame.data, part.place.bytes);
  }
  return {*this, std::move(buffers)};
}

void Pager::release() noexcept try {
  const EventPtr compute = device_.record();
  const std::scoped_lock lock(mutex_);
  std::vector<Part*> released;
  const int64_t group_end = bookings_.front().group_end;
  for (; !bookings_.empty() && bookings_.front().position < group_end; bookings_.pop_front()) {
    const Booking& booking = bookings_.front();
    Part& part = *released.emplace_back(booking.part);
    part.leased = false;
    part.first = booking.next;
    if (part.first == nullptr) part.last = nullptr;
    if (booking.side == Side::kDevice) part.frame(Side::kDevice).last_compute = compute;
    if (booking.access == Access::kConsume) part.drop();
    for (const Side side : kSides) {
      if (needs_slot(part.entry->home, booking.side, side)) --part.frame(side).pins;
    }
  }
  // The cursor goes first: a part that it pins again need not be written home in between.
  advance_cursor();
  for (Part* part : released) move_if_needed(*part);
} catch (...) {
  const std::scoped_lock lock(mutex_);
  if (!error_) error_ = std::current_exception();
}

void Pager::divide(EntryId id, std::span<const int64_t> part_bytes) {
  std::unique_lock lock(mutex_);
  forget(id, lock);
  store_.divide(id, part_bytes);
  reset_parts(id);
}

void Pager::discard(EntryId id) {
  std::unique_lock lock(mutex_);
  forget(id, lock);
}

void Pager::forget(EntryId id, std::unique_lock<std::mutex>& lock) {
  for (Part& part : parts_.at(id)) {
    HEADRACE_CHECK(part.first == nullptr, "Pager: {} is still scheduled", part.entry->name);
    part.drop();
    changed_.wait(lock, [&] { return !part.moving; });
    for (Frame& frame : part.frames) {
      if (frame.slot == nullptr) continue;
      *frame.slot = {.data = frame.data, .last_compute = frame.last_compute};
      frame = {};
    }
  }
  advance_cursor();
}

void Pager::reset_parts(EntryId id) {
  const Entry& entry = store_.entries()[id];
  parts_[id].clear();
  for (const Store::Place& place : store_.parts(id)) {
    Part& part = parts_[id].emplace_back();
    part.entry = &entry;
    part.place = place;
    part.frame(entry.home == Home::kDevice ? Side::kDevice : Side::kHost).data = place.data;
    if (entry.home == Home::kDevice) part.frame(Side::kDevice).last_compute = device_.record();
    part.drop();
  }
}

Side Pager::side_of(const Use& use) const {
  return device_.shares_host_memory() ? Side::kHost : use.side;
}

size_t Pager::slot_class(const Entry& entry, Side side) const {
  const auto& classes = store_.slots(side);
  return std::ranges::lower_bound(classes, entry.slot_bytes(), {}, &Store::SlotBuffers::bytes) -
         classes.begin();
}

// A group that could never be served is an error here, and not a hang later.
void Pager::check_group(const std::vector<Use>& group) const {
  HEADRACE_CHECK(!group.empty(), "Pager: an empty group");
  std::set<std::pair<EntryId, int32_t>> seen;
  std::map<std::pair<Side, size_t>, size_t> needed;
  for (const Use& use : group) {
    const Entry& entry = store_.entries().at(use.entry);
    HEADRACE_CHECK(use.part >= 0 && use.part < std::ssize(parts_[use.entry]),
                   "Pager: {} has no part {}", entry.name, use.part);
    HEADRACE_CHECK(seen.emplace(use.entry, use.part).second, "Pager: a group names {} twice",
                   entry.name);
    HEADRACE_CHECK(entry.home != Home::kSource || !changes(use.access), "Pager: {} is read-only",
                   entry.name);
    for (const Side side : kSides) {
      if (!needs_slot(entry.home, side_of(use), side)) continue;
      const auto& classes = store_.slots(side);
      const size_t index = slot_class(entry, side);
      HEADRACE_CHECK(index < classes.size() &&
                         ++needed[std::pair(side, index)] <= classes[index].buffers.size(),
                     "Pager: too few slots for the group that uses {}", entry.name);
    }
  }
}

// The background's side. All of it runs under the lock.

void Pager::advance_cursor() {
  for (; cursor_ < end_;) {
    const Booking& booking = bookings_[cursor_ - bookings_.front().position];
    Part& part = *booking.part;
    const auto needs = [&](Side side) { return needs_slot(part.entry->home, booking.side, side); };
    for (const Side side : kSides) {
      if (needs(side) && part.frame(side).slot == nullptr && !find_slot(booking, side)) return;
    }
    for (const Side side : kSides) part.frame(side).pins += needs(side) ? 1 : 0;
    ++cursor_;
    move_if_needed(part);
  }
}

bool Pager::can_evict(Part& part, Side side) {
  if (part.frame(side).pins > 0) return false;
  if (side == Side::kHost) return !part.moving && (part.home_is_current() || part.empty());
  const bool only_copy =
      part.frame(side).current && !part.frame(Side::kHost).current && !part.file_current;
  return !part.moving && !only_copy;
}

bool Pager::find_slot(const Booking& booking, Side side) {
  const auto next_use = [&](const Part& part) {
    const Booking* use = part.first;
    while (use != nullptr &&
           (use->position < cursor_ || !needs_slot(part.entry->home, use->side, side))) {
      use = use->next;
    }
    return use != nullptr ? use->position : kNever;
  };
  Slot* best = nullptr;
  // What the booking's own group needs is never given up: it would only be fetched again.
  int64_t best_next_use = booking.group_end - 1;
  for (Slot& slot : slots_[static_cast<size_t>(side)][slot_class(*booking.part->entry, side)]) {
    if (slot.owner == nullptr || (slot.owner->empty() && can_evict(*slot.owner, side) &&
                                  next_use(*slot.owner) >= booking.group_end)) {
      best = &slot;
      break;
    }
    if (can_evict(*slot.owner, side) && next_use(*slot.owner) > best_next_use) {
      best = &slot;
      best_next_use = next_use(*slot.owner);
    }
  }
  if (best == nullptr) return false;
  if (best->owner != nullptr) {
    best->last_compute = std::exchange(best->owner->frame(side), {}).last_compute;
  }
  best->owner = booking.part;
  booking.part->frame(side) = {
      .data = best->data, .slot = best, .last_compute = best->last_compute};
  return true;
}

// Starts the one transfer that brings a part towards its next use, or else towards its home.
void Pager::move_if_needed(Part& part) {
  if (part.moving || part.leased || stopping_ || error_) return;
  const Frame& host = part.frame(Side::kHost);
  const Frame& device = part.frame(Side::kDevice);
  const Booking* use = part.first;
  if (use != nullptr && use->position < cursor_ && use->access != Access::kWrite &&
      !part.frame(use->side).current) {
    if (part.empty()) {
      error_ = std::make_exception_ptr(
          Error(fmt::format("Pager: {} is read before it is written", part.entry->name)));
    } else {
      start_transfer(part, false, host.current ? Side::kDevice : Side::kHost);
    }
  } else if (part.empty() || part.home_is_current()) {
    return;
  } else if (!host.current) {
    if (device.pins == 0) start_transfer(part, false, Side::kHost);
  } else if (host.pins == 0) {
    start_transfer(part, part.place.file != nullptr, Side::kDevice);
  }
}

// Fills the file from the host, or else the frame on `side` from its nearest current neighbour.
void Pager::start_transfer(Part& part, bool to_file, Side side) {
  Frame& host = part.frame(Side::kHost);
  Frame& device = part.frame(Side::kDevice);
  const Store::Place& place = part.place;
  const auto begin = [&](Track track, int64_t& counter, bool& filled) -> Completion {
    part.moving = true;
    ++transfers_;
    counter += place.bytes;
    return [this, &part, &filled, track, start = now_seconds()](const std::exception_ptr& error) {
      trace_span(track, part.entry->name, start, part.place.bytes);
      const std::scoped_lock lock(mutex_);
      if (error && !error_) error_ = error;
      filled = !std::exchange(part.dropped, false) && !error;
      part.moving = false;
      --transfers_;
      move_if_needed(part);
      advance_cursor();
      changed_.notify_all();
    };
  };
  if (to_file) {
    disk_.write(*place.file, place.offset, host.data, place.bytes,
                begin(Track::kDiskWrite, counters_.disk_write_bytes, part.file_current));
  } else if (side == Side::kDevice) {
    device_.upload({device.data, host.data, place.bytes, device.last_compute,
                    begin(Track::kUpload, counters_.upload_bytes, device.current)});
  } else if (device.current) {
    device_.download({host.data, device.data, place.bytes, device.last_compute,
                      begin(Track::kDownload, counters_.download_bytes, host.current)});
  } else {
    disk_.read(*place.file, place.offset, host.data, place.bytes,
               begin(Track::kDiskRead, counters_.disk_read_bytes, host.current));
  }
}

// A part that is still being written home can be read meanwhile, but not changed.
bool Pager::has_arrived(const Booking& booking) {
  Part& part = *booking.part;
  if (changes(booking.access) && part.moving) return false;
  return booking.access == Access::kWrite || part.frame(booking.side).current;
}

}  // namespace headrace
