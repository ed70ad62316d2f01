#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "io/disk_queue.h"
#include "memory/store.h"

namespace headrace {

class Pager;

// The buffers of one group of uses, in the group's order. They are the holder's until the lease
// ends; compute that was queued on the device by then may still be running.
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

// Moves the Store's entries between their homes and the memory that computes on them.
//
// The caller schedules groups of uses, and then takes them as leases, one at a time and in the same
// order. A cursor runs ahead through the schedule, and gives each use a slot for as long as slots
// can be had. What has a slot is fetched at once, what was changed is written home behind the
// caller, and the slot to give up is the one whose contents are needed last. So the schedule always
// advances, provided that each single group fits in the slots.
//
// One thread calls the methods; transfers end on others. After a transfer fails, every later call
// throws its error. The destructor waits for transfers in flight, and starts no more.
class Pager {
 public:
  struct Counters {
    double wait_seconds = 0;  // Spent in next().
    int64_t disk_read_bytes = 0;
    int64_t disk_write_bytes = 0;
    int64_t upload_bytes = 0;
    int64_t download_bytes = 0;
  };

  Pager(Store& store, Device& device, DiskQueue& disk);
  ~Pager();
  Pager(const Pager&) = delete;
  Pager& operator=(const Pager&) = delete;

  // Appends groups to the schedule. A group names a part at most once.
  void schedule(std::span<const std::vector<Use>> groups);
  // Waits until all of the oldest scheduled group has arrived.
  Lease next();

  // Drops an entry's contents and cuts it into new parts. No use of it may be scheduled.
  void divide(EntryId id, std::span<const int64_t> part_bytes);
  // Drops an entry's contents. No use of it may be scheduled.
  void discard(EntryId id);

  Counters counters() const;

 private:
  friend class Lease;
  struct Part;

  // A scheduled use.
  struct Booking {
    Part* part = nullptr;
    Access access = Access::kRead;
    Side side = Side::kHost;
    int64_t position = 0;
    int64_t group_end = 0;    // The position after its group's last use.
    Booking* next = nullptr;  // Of the same part.
  };

  struct Slot {
    std::byte* data = nullptr;
    Part* owner = nullptr;
    EventPtr last_compute = nullptr;  // Of a previous owner.
  };

  // A part's room on one side: its home, a slot, or nothing.
  struct Frame {
    std::byte* data = nullptr;
    Slot* slot = nullptr;
    bool current = false;  // It holds the part's latest contents.
    int pins = 0;          // Bookings behind the cursor that need the slot.
    EventPtr last_compute = nullptr;
  };

  struct Part {
    const Entry* entry = nullptr;
    Store::Place place;
    std::array<Frame, 2> frames;  // By Side.
    bool file_current = false;
    bool leased = false;
    bool moving = false;   // A part has one transfer at a time.
    bool dropped = false;  // Its contents were dropped under that transfer.
    Booking* first = nullptr;
    Booking* last = nullptr;

    Frame& frame(Side side) { return frames[static_cast<size_t>(side)]; }
    bool empty() const { return !file_current && !frames[0].current && !frames[1].current; }
    bool home_is_current() const;
    void drop();
  };

  void reset_parts(EntryId id);
  void forget(EntryId id, std::unique_lock<std::mutex>& lock);
  size_t slot_class(const Entry& entry, Side side) const;
  void check_group(const std::vector<Use>& group) const;
  Side side_of(const Use& use) const;

  void advance_cursor();
  bool find_slot(const Booking& booking, Side side);
  static bool can_evict(Part& part, Side side);
  void move_if_needed(Part& part);
  void start_transfer(Part& part, bool to_file, Side side);
  static bool has_arrived(const Booking& booking);
  void release() noexcept;

  Store& store_;
  Device& device_;
  DiskQueue& disk_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::vector<Part>> parts_;
  std::array<std::vector<std::vector<Slot>>, 2> slots_;  // By Side, then class.
  std::deque<Booking> bookings_;
  int64_t end_ = 0;     // The position of the next use to be scheduled.
  int64_t cursor_ = 0;  // Bookings before this position have their slots.
  int transfers_ = 0;
  bool stopping_ = false;
  std::exception_ptr error_;
  Counters counters_;
};

}  // namespace headrace
