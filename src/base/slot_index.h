#pragma once

#include <cstdint>
#include <vector>

namespace headrace {

// A hash table of the numbers of things that the caller keeps in an array, keys and all. It takes
// eight bytes for each, and never grows. Not thread-safe.
class SlotIndex {
 public:
  static constexpr int32_t kAbsent = -1;
  static constexpr int64_t kBytesPerSlot = 8;

  explicit SlotIndex(int64_t most_slots = 0) : buckets_(2 * most_slots + 1, kAbsent) {}

  int64_t most_slots() const { return std::ssize(buckets_) / 2; }

  // The slot for which `has_key` holds. If it is kAbsent, assigning to it inserts one. Any number
  // that follows from the key will do as `hash`.
  template <class HasKey>
  int32_t& find(uint64_t hash, const HasKey& has_key) {
    size_t at = home_of(hash);
    while (buckets_[at] != kAbsent && !has_key(buckets_[at])) at = after(at);
    return buckets_[at];
  }

  void prefetch(uint64_t hash) const { __builtin_prefetch(&buckets_[home_of(hash)]); }

  // For a slot whose key is not there yet.
  void insert(uint64_t hash, int32_t slot) {
    find(hash, [](int32_t) { return false; }) = slot;
  }

  // Later slots of its cluster move up, so no gap hides them.
  template <class HashOf>
  void erase(int32_t slot, const HashOf& hash_of) {
    size_t gap = &find(hash_of(slot), [slot](int32_t at) { return at == slot; }) - buckets_.data();
    for (size_t at = after(gap); buckets_[at] != kAbsent; at = after(at)) {
      const size_t home = home_of(hash_of(buckets_[at]));
      if (gap < at ? home > gap && home <= at : home > gap || home <= at) continue;
      buckets_[gap] = buckets_[at];
      gap = at;
    }
    buckets_[gap] = kAbsent;
  }

 private:
  size_t home_of(uint64_t hash) const {
    hash *= 0x9e3779b97f4a7c15;
    return (((hash ^ (hash >> 32)) * 0x9e3779b97f4a7c15 >> 32) * buckets_.size()) >> 32;
  }
  size_t after(size_t at) const { return at + 1 == buckets_.size() ? 0 : at + 1; }

  std::vector<int32_t> buckets_;
};

}  // namespace headrace
