#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>

#include "base/worker.h"
#include "io/disk_queue.h"
#include "memory/page_table.h"
#include "memory/store.h"

namespace headrace {

class Pager;

// The buffers of one group of uses, in the group's order. They are the holder's until the lease
// ends. Those on the device are for its compute stream alone: their uploads may still be under way
// at the start, and the compute at the end.
class Lease {
 public:
  ~Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  std::span<std::byte> operator[](size_t use) const { return buffers_.at(use); }

 private:
  friend class Pager;
  Lease(Pager& pager, std::vector<std::span<std::byte>> buffers)
      : pager_(pager), buffers_(std::move(buffers)) {}

  Pager& pager_;
  std::vector<std::span<std::byte>> buffers_;
};

// The home of a Home::kFile entry. Its parts lie end to end from `offset`.
struct FileRange {
  std::shared_ptr<const File> file;
  int64_t offset = 0;
  // A writable range starts empty, and each of its parts must start on a disk page.
  bool writable = false;
  std::vector<uint64_t> checksums;  // Of the parts of a read-only range, where they are known.
  FilePieces pieces;                // If a read-only range is joined from several, all of them.
};

// Moves the Store's entries between their homes and the memory that computes on them, as a
// PageTable decides. The caller schedules groups of uses, and takes them as leases in that order.
//
// A part gets a checksum on its way to a file, and is checked on its way back. So a lost write or a
// flipped bit is a DiskError, and never reaches the caller as data.
//
// One thread calls the methods; transfers end on others. After a transfer fails, every later wait
// throws its error. The destructor waits for transfers and compute in flight, and starts no more.
class Pager {
 public:
  struct Counters {
    double wait_seconds = 0;  // Spent in next() and flush().
    int64_t disk_read_bytes = 0;
    int64_t disk_write_bytes = 0;
    int64_t upload_bytes = 0;
    int64_t download_bytes = 0;
  };

  Pager(Store& store, Device& device, DiskQueue& disk);
  ~Pager();
  Pager(const Pager&) = delete;
  Pager& operator=(const Pager&) = delete;

  // Appends groups to the schedule. A group names a part at most once. An empty one is passed over.
  void schedule(std::span<const std::vector<Use>> groups);
  // Waits until the oldest scheduled group has its slots, and all of it has been read from files.
  Lease next();
  // Forgets the groups that were not taken yet. No lease may be held.
  void cancel();

  // These drop an entry's contents. No use of it may be scheduled.
  void discard(EntryId id);
  void divide(EntryId id, std::span<const int64_t> part_bytes);
  void attach(EntryId id, FileRange range);

  // Whether all parts of these entries have been written and have reached their homes.
  bool is_home(std::span<const EntryId> ids);
  // Waits until they have.
  void flush(std::span<const EntryId> ids);
  // Of each part, as it was last written to its file.
  std::vector<uint64_t> checksums(EntryId id) const;

  // For a caller who cannot foresee its uses, and so has the slots serve as a cache. Whether a use
  // on that side would need no transfer, and how likely a use is that is not scheduled yet.
  bool is_in(EntryId id, Side side) const;
  void set_heat(EntryId id, double heat);
  // As PageTable::read_ahead.
  bool read_ahead(EntryId id);
  bool is_moving(EntryId id) const;

  Counters counters() const;

 private:
  friend class Lease;
  using Part = PageTable::Part;
  using Route = PageTable::Route;

  void release() noexcept;
  void await_idle(EntryId id, std::unique_lock<std::mutex>& lock);
  void reset(EntryId id, bool read_only);
  bool all_home(std::span<const EntryId> ids);
  std::byte* buffer_of(const Part& part, Side side) const;
  EventPtr& last_compute(const Part& part);
  void start_transfer(Part& part);
  void read_checked(const Part& part, Completion done);

  Store& store_;
  Device& device_;
  DiskQueue& disk_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  PageTable table_;
  std::vector<std::vector<std::optional<uint64_t>>> checksums_;  // By entry, then part.
  std::vector<FilePieces> pieces_;
  // The last compute on each device slot, and on each entry that lives on the device.
  std::map<int32_t, EventPtr> slot_events_;
  std::map<EntryId, EventPtr> home_events_;
  std::map<const Part*, EventPtr> uploads_;  // The ends of those under way.
  int transfers_ = 0;
  Counters counters_;
  Workers hashers_{2};
};

}  // namespace headrace
