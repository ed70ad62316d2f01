#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <ranges>

#include "memory/entry.h"

namespace headrace {

// The pager's decisions, with no memory, thread or clock of its own. The Pager carries them out,
// and the planner replays them in simulated time, so a prediction comes from the real policy.
//
// The caller schedules groups of uses, and then takes them one at a time and in the same order. A
// cursor runs ahead through the schedule, and gives each use a slot for as long as slots can be
// had. What has a slot is fetched at once, what was changed is written home behind the caller, and
// the slot to give up is the one whose contents are needed last, or among those that no scheduled
// use needs, the coldest. So the schedule always advances, provided that each single group fits in
// the slots.
//
// Not thread-safe.
class PageTable {
 public:
  static constexpr int32_t kNoSlot = -1;

  // The first two are between the host and a home beyond it.
  enum class Route : uint8_t { kRead, kWrite, kUpload, kDownload };

  struct Booking;

  // A part's room on one side: its home, a slot, or nothing.
  struct Frame {
    int32_t slot = kNoSlot;
    bool current = false;  // It holds the part's latest contents.
    int pins = 0;          // Bookings behind the cursor that need the slot.
  };

  struct Part {
    EntryId entry = 0;
    int32_t index = 0;
    Home home = Home::kRam;
    bool read_only = false;
    std::array<Frame, 2> frames;  // By Side.
    bool file_current = false;
    bool leased = false;
    bool moving = false;         // A part has one transfer at a time.
    bool dropped = false;        // Its contents were dropped under that transfer.
    Route route = Route::kRead;  // Of that transfer.
    Booking* first = nullptr;
    Booking* last = nullptr;
    double heat = 0;

    Frame& frame(Side side) { return frames[static_cast<size_t>(side)]; }
    const Frame& frame(Side side) const { return frames[static_cast<size_t>(side)]; }
    bool empty() const { return !file_current && !frames[0].current && !frames[1].current; }
    bool& current_at_home();
    void drop();
  };

  // A scheduled use.
  struct Booking {
    Part* part = nullptr;
    Access access = Access::kRead;
    Side side = Side::kHost;
    int64_t position = 0;
    int64_t group_end = 0;    // The position after its group's last use.
    Booking* next = nullptr;  // Of the same part.

    // Such a use can be taken at once. It is the device that then waits for the upload.
    bool follows_upload() const {
      return side == Side::kDevice && part->moving && part->route == Route::kUpload;
    }
  };

  using Group = std::ranges::subrange<std::deque<Booking>::const_iterator>;
  // Starts a part's transfer. Its end is to be told to finish(), but not from inside this call.
  using Start = std::function<void(Part&)>;

  // `entries` must outlive the table. They start empty, in their first parts.
  PageTable(std::span<const Entry> entries, const Slots& slots, bool shared_memory, Start start);

  // Throws Error for a group that could never be served, which would otherwise be a hang.
  void check(const std::vector<Use>& group) const;
  void schedule(std::span<const std::vector<Use>> groups);
  // The oldest scheduled group.
  Group front() const;
  // The first use of that group whose bytes are not there or on their way up yet, or null.
  const Booking* late_use() const;
  // Begin and end the use of that group.
  void take();
  void release();
  // Forgets every scheduled group. What was changed still goes home.
  void cancel();

  void finish(Part& part, bool succeeded);
  // Starts no transfer from now on. The first error is kept.
  void halt(const std::exception_ptr& error);
  const std::exception_ptr& error() const { return error_; }

  // Drops an entry's contents. No use of it may be scheduled.
  void drop(EntryId id);
  bool is_moving(EntryId id) const;
  // For an entry that is dropped and not moving: frees its slots, and gives it this many parts.
  void reset(EntryId id, size_t parts, bool read_only = false);
  // Declares that an entry's home holds its contents.
  void fill(EntryId id);
  // Whether all of it has been written, and has reached its home.
  bool is_home(EntryId id);
  // Whether all of it is in that side's memory.
  bool is_in(EntryId id, Side side) const;
  void set_heat(EntryId id, double heat);
  // Starts to read an entry of one part from its file, for a use that may come, if a slot of the
  // host can be had that no scheduled use needs. Returns whether it did.
  bool read_ahead(EntryId id);

 private:
  Side side_of(const Use& use) const { return shared_memory_ ? Side::kHost : use.side; }
  void advance_cursor();
  static void unpin(const Booking& booking);
  bool find_slot(const Booking& booking, Side side);
  static bool can_evict(Part& part, Side side);
  void move_if_needed(Part& part);

  std::span<const Entry> entries_;
  bool shared_memory_;
  Start start_;
  std::vector<std::vector<Part>> parts_;
  // By Side: each slot's owner, and the range of slots that each entry may use.
  std::array<std::vector<Part*>, 2> owners_;
  std::array<std::vector<std::pair<int32_t, int32_t>>, 2> slot_ranges_;
  std::deque<Booking> bookings_;
  int64_t end_ = 0;     // The position of the next use to be scheduled.
  int64_t cursor_ = 0;  // Bookings before this position have their slots.
  bool halted_ = false;
  std::exception_ptr error_;
};

}  // namespace headrace
