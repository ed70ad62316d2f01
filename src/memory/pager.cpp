#include "memory/pager.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "base/sizes.h"
#include "base/system.h"
#include "base/trace.h"

namespace headrace {

Lease::~Lease() { pager_.release(); }

Pager::Pager(Store& store, Device& device, DiskQueue& disk)
    : store_(store),
      device_(device),
      disk_(disk),
      table_(store.entries(), store.slots(), device.shares_host_memory(),
             std::bind_front(&Pager::start_transfer, this)),
      checksums_(store.entries().size()),
      pieces_(store.entries().size()) {
  for (EntryId id = 0; id < std::ssize(checksums_); ++id) reset(id, false);
}

Pager::~Pager() {
  std::unique_lock lock(mutex_);
  table_.halt(nullptr);
  changed_.wait(lock, [this] { return transfers_ == 0; });
  device_.drain_quietly();
}

Pager::Counters Pager::counters() const {
  const std::scoped_lock lock(mutex_);
  return counters_;
}

// The caller's side.

void Pager::schedule(std::span<const std::vector<Use>> groups) {
  const std::scoped_lock lock(mutex_);
  for (const std::vector<Use>& group : groups) {
    table_.check(group);
    for (const Use& use : group) {
      const Entry& entry = store_.entries()[use.entry];
      HEADRACE_CHECK(entry.home != Home::kFile || store_.parts(use.entry)[0].file != nullptr,
                     "Pager: {} is attached to no file", entry.name);
    }
  }
  table_.schedule(groups);
}

Lease Pager::next() {
  std::unique_lock lock(mutex_);
  if (table_.error()) std::rethrow_exception(table_.error());
  if (const PageTable::Booking* late = table_.late_use()) {
    const double start_seconds = now_seconds();
    changed_.wait(lock, [this] { return table_.error() || table_.late_use() == nullptr; });
    counters_.wait_seconds += now_seconds() - start_seconds;
    trace_span(Track::kWait, store_.entries()[late->part->entry].name, start_seconds);
    if (table_.error()) std::rethrow_exception(table_.error());
  }
  std::vector<std::span<std::byte>> buffers;
  for (const PageTable::Booking& booking : table_.front()) {
    const Part& part = *booking.part;
    if (booking.follows_upload()) device_.wait_for(uploads_.at(&part));
    buffers.emplace_back(buffer_of(part, booking.side), store_.parts(part.entry)[part.index].bytes);
  }
  table_.take();
  return {*this, std::move(buffers)};
}

void Pager::release() noexcept try {
  const std::scoped_lock lock(mutex_);
  EventPtr compute;
  for (const PageTable::Booking& booking : table_.front()) {
    if (booking.side != Side::kDevice) continue;
    if (!compute) compute = device_.record();
    last_compute(*booking.part) = compute;
  }
  table_.release();
} catch (...) {
  const std::scoped_lock lock(mutex_);
  table_.halt(std::current_exception());
}

void Pager::cancel() {
  const std::scoped_lock lock(mutex_);
  table_.cancel();
}

void Pager::discard(EntryId id) {
  const std::scoped_lock lock(mutex_);
  table_.drop(id);
}

void Pager::divide(EntryId id, std::span<const int64_t> part_bytes) {
  std::unique_lock lock(mutex_);
  await_idle(id, lock);
  store_.divide(id, part_bytes);
  reset(id, false);
}

void Pager::attach(EntryId id, FileRange range) {
  std::unique_lock lock(mutex_);
  await_idle(id, lock);
  HEADRACE_CHECK(std::ssize(range.pieces) <= store_.entries()[id].file_pieces,
                 "Pager: {} has no room for {} pieces", store_.entries()[id].name,
                 range.pieces.size());
  store_.attach(id, std::move(range.file), range.offset);
  pieces_[id] = std::move(range.pieces);
  reset(id, !range.writable);
  HEADRACE_CHECK(range.checksums.empty() || range.checksums.size() == checksums_[id].size(),
                 "Pager: {} checksums for the {} parts of {}", range.checksums.size(),
                 checksums_[id].size(), store_.entries()[id].name);
  std::ranges::copy(range.checksums, checksums_[id].begin());
}

void Pager::await_idle(EntryId id, std::unique_lock<std::mutex>& lock) {
  table_.drop(id);
  changed_.wait(lock, [&] { return !table_.is_moving(id); });
}

void Pager::reset(EntryId id, bool read_only) {
  table_.reset(id, store_.parts(id).size(), read_only);
  checksums_[id].assign(store_.parts(id).size(), std::nullopt);
}

bool Pager::all_home(std::span<const EntryId> ids) {
  if (table_.error()) std::rethrow_exception(table_.error());
  return std::ranges::all_of(ids, [this](EntryId id) { return table_.is_home(id); });
}

bool Pager::is_home(std::span<const EntryId> ids) {
  const std::scoped_lock lock(mutex_);
  return all_home(ids);
}

void Pager::flush(std::span<const EntryId> ids) {
  std::unique_lock lock(mutex_);
  const double start_seconds = now_seconds();
  while (!all_home(ids)) {
    HEADRACE_CHECK(transfers_ > 0, "Pager::flush: a part was never written");
    changed_.wait(lock);
  }
  counters_.wait_seconds += now_seconds() - start_seconds;
}

bool Pager::is_in(EntryId id, Side side) const {
  const std::scoped_lock lock(mutex_);
  return table_.is_in(id, side);
}

void Pager::set_heat(EntryId id, double heat) {
  const std::scoped_lock lock(mutex_);
  table_.set_heat(id, heat);
}

bool Pager::is_moving(EntryId id) const {
  const std::scoped_lock lock(mutex_);
  return table_.is_moving(id);
}

bool Pager::read_ahead(EntryId id) {
  const std::scoped_lock lock(mutex_);
  return table_.read_ahead(id);
}

std::vector<uint64_t> Pager::checksums(EntryId id) const {
  const std::scoped_lock lock(mutex_);
  std::vector<uint64_t> values;
  for (const std::optional<uint64_t>& value : checksums_.at(id)) {
    if (!value) fail("Pager: a part of {} has not been written", store_.entries()[id].name);
    values.push_back(*value);
  }
  return values;
}

// The background's side. Transfers start under the lock, and end by taking it.

std::byte* Pager::buffer_of(const Part& part, Side side) const {
  const int32_t slot = part.frame(side).slot;
  const Store::Place& place = store_.parts(part.entry)[part.index];
  if (slot == PageTable::kNoSlot) return place.data;
  // A range of a file stays where the read leaves it, unless its values would be misaligned there.
  const bool stays = side == Side::kHost && place.offset % sizeof(float) == 0;
  return store_.slot(side, slot) + (stays ? place.offset % kDiskPageBytes : 0);
}

EventPtr& Pager::last_compute(const Part& part) {
  return part.home == Home::kDevice ? home_events_[part.entry]
                                    : slot_events_[part.frame(Side::kDevice).slot];
}

void Pager::start_transfer(Part& part) {
  const Route route = part.route;
  const Store::Place place = store_.parts(part.entry)[part.index];
  const auto begin = [&](Track track, int64_t& counter) -> Completion {
    ++transfers_;
    counter += place.bytes;
    return [this, &part, track, bytes = place.bytes,
            start = now_seconds()](const std::exception_ptr& error) {
      trace_span(track, store_.entries()[part.entry].name, start, bytes);
      const std::scoped_lock lock(mutex_);
      if (error) table_.halt(error);
      --transfers_;
      uploads_.erase(&part);
      table_.finish(part, !error);
      changed_.notify_all();
    };
  };
  std::byte* host = buffer_of(part, Side::kHost);
  if (route == Route::kRead) {
    read_checked(part, begin(Track::kDiskRead, counters_.disk_read_bytes));
  } else if (route == Route::kWrite) {
    // Nothing else touches the checksum of a part that is moving.
    hashers_.post([this, place, host, &sum = checksums_[part.entry][part.index],
                   done = begin(Track::kDiskWrite, counters_.disk_write_bytes)] {
      sum = checksum(host, place.bytes);
      disk_.write(*place.file, place.offset, host, place.bytes, done);
    });
  } else if (route == Route::kUpload) {
    uploads_[&part] =
        device_.upload({buffer_of(part, Side::kDevice), host, place.bytes, last_compute(part),
                        begin(Track::kUpload, counters_.upload_bytes)});
  } else {
    device_.download({host, buffer_of(part, Side::kDevice), place.bytes, last_compute(part),
                      begin(Track::kDownload, counters_.download_bytes)});
  }
}

void Pager::read_checked(const Part& part, Completion done) {
  const Store::Place place = store_.parts(part.entry)[part.index];
  std::byte* host = buffer_of(part, Side::kHost);
  auto check = [place, host, done, &name = store_.entries()[part.entry].name,
                expected = checksums_[part.entry][part.index]] {
    if (!expected || checksum(host, place.bytes) == *expected) {
      done(nullptr);
      return;
    }
    done(std::make_exception_ptr(checksum_mismatch(*place.file, place.offset, name)));
  };
  Completion arrived = [this, check = std::move(check),
                        done = std::move(done)](const std::exception_ptr& error) {
    error ? done(error) : hashers_.post(check);
  };
  if (const FilePieces& pieces = pieces_[part.entry]; !pieces.empty()) {
    disk_.read(cut(pieces, place.offset - pieces[0].offset, place.bytes), host, std::move(arrived));
  } else {
    disk_.read(*place.file, place.offset, host, place.bytes, std::move(arrived));
  }
}

}  // namespace headrace
