#pragma once

#include <utility>

#include "base/slot_index.h"

namespace headrace {

// Which row is in which slot, and which leaves next. It holds no rows, and is not thread-safe.
//
// The policy is S3-FIFO (Yang et al., 2023). A new row is on probation, and joins the main queue
// only if it is used again there, or comes back soon after leaving. So a scan passes through an
// eighth of the slots, and leaves the others alone.
class RowCache {
 public:
  static constexpr int32_t kAbsent = SlotIndex::kAbsent;
  static constexpr int64_t kBytesPerSlot = 18 + SlotIndex::kBytesPerSlot;
  static constexpr int64_t kLeastSlots = 8;

  explicit RowCache(int32_t slots);

  int64_t slots() const { return std::ssize(slots_); }
  // The most rows to bring in at once: for use now, and for use later.
  int64_t most_demanded() const { return slots() / 8; }
  int64_t most_awaited() const { return slots() / 2; }

  int32_t find(int64_t row);
  void prefetch(int64_t row) const { index_.prefetch(row); }
  void note_use(int32_t slot);
  // Keeps a row for a use that is to come.
  void await(int32_t slot) { slots_[slot].awaited = true; }

  int64_t row_in(int32_t slot) const { return slots_[slot].row; }
  bool is_dirty(int32_t slot) const { return slots_[slot].dirty; }
  void set_dirty(int32_t slot, bool dirty);
  int64_t dirty_count() const { return dirty_count_; }

  // A slot that is free, or else the next to leave, whose row can be found until it is vacated.
  // It must then be filled or given back.
  int32_t take();
  void vacate(int32_t slot);
  // An awaited row's first use is not a second one.
  void fill(int32_t slot, int64_t row, bool awaited);
  void give_back(int32_t slot);

 private:
  struct Slot {
    int64_t row = -1;
    int32_t next = kAbsent;
    int8_t uses = 0;
    bool dirty = false;
    bool awaited = false;
  };

  struct Queue {
    int32_t head = kAbsent;
    int32_t tail = kAbsent;
    int64_t size = 0;
  };

  void push(Queue& queue, int32_t slot);
  int32_t pop(Queue& queue);
  // Where a row that left probation is remembered, and by what.
  std::pair<uint16_t&, uint16_t> ghost_of(int64_t row);

  std::vector<Slot> slots_;
  SlotIndex index_;
  std::vector<uint16_t> ghosts_;
  Queue free_;
  Queue probation_;
  Queue main_;
  int64_t dirty_count_ = 0;
};

}  // namespace headrace
