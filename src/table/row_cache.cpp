#include "table/row_cache.h"

#include "base/random.h"

namespace headrace {

RowCache::RowCache(int32_t slots) : slots_(slots), index_(slots), ghosts_(slots) {
  static_assert(sizeof(Slot) + sizeof(uint16_t) + SlotIndex::kBytesPerSlot == kBytesPerSlot);
  for (int32_t slot = 0; slot < slots; ++slot) push(free_, slot);
}

int32_t RowCache::find(int64_t row) {
  return index_.find(row, [&](int32_t slot) { return slots_[slot].row == row; });
}

void RowCache::note_use(int32_t slot) {
  constexpr int8_t kMostUses = 3;
  slots_[slot].awaited = false;
  if (slots_[slot].uses < kMostUses) ++slots_[slot].uses;
}

void RowCache::set_dirty(int32_t slot, bool dirty) {
  if (std::exchange(slots_[slot].dirty, dirty) != dirty) dirty_count_ += dirty ? 1 : -1;
}

int32_t RowCache::take() {
  if (free_.size > 0) return pop(free_);
  while (true) {
    const bool awaited = probation_.size > 0 && slots_[probation_.head].awaited;
    const bool on_probation =
        main_.size == 0 || probation_.size > (awaited ? most_awaited() : most_demanded());
    const int32_t taken = pop(on_probation ? probation_ : main_);
    Slot& slot = slots_[taken];
    if (slot.uses <= 0 && (on_probation || !slot.awaited)) {
      if (on_probation) {
        const auto [ghost, mark] = ghost_of(slot.row);
        ghost = mark;
      }
      return taken;
    }
    if (!on_probation && !std::exchange(slot.awaited, false)) --slot.uses;
    push(main_, taken);
  }
}

void RowCache::vacate(int32_t slot) {
  if (slots_[slot].row < 0) return;
  index_.erase(slot, [this](int32_t other) { return slots_[other].row; });
  set_dirty(slot, false);
  slots_[slot] = {};
}

void RowCache::fill(int32_t slot, int64_t row, bool awaited) {
  slots_[slot] = {.row = row, .uses = static_cast<int8_t>(awaited ? -1 : 0), .awaited = awaited};
  index_.insert(row, slot);
  const auto [ghost, mark] = ghost_of(row);
  push(ghost == mark ? main_ : probation_, slot);
}

void RowCache::give_back(int32_t slot) { push(slots_[slot].row < 0 ? free_ : main_, slot); }

void RowCache::push(Queue& queue, int32_t slot) {
  (queue.size++ == 0 ? queue.head : slots_[queue.tail].next) = slot;
  queue.tail = slot;
}

int32_t RowCache::pop(Queue& queue) {
  --queue.size;
  return std::exchange(queue.head, slots_[queue.head].next);
}

std::pair<uint16_t&, uint16_t> RowCache::ghost_of(int64_t row) {
  const uint64_t bits = random_bits(0, row);
  return {ghosts_[(bits >> 32) * ghosts_.size() >> 32], static_cast<uint16_t>(bits | 1)};
}

}  // namespace headrace
