#include "memory/entry.h"

#include "base/sizes.h"

namespace headrace {

int64_t Entry::extent_bytes() const {
  return round_up(bytes, kBlockBytes) + (max_parts - 1) * kBlockBytes;
}

int64_t Entry::slot_bytes() const {
  // A range of a source file starts anywhere, so reading it can take one block more.
  return round_up(part_bytes, kBlockBytes) + (home == Home::kSource ? kBlockBytes : 0);
}

Footprint footprint_of(std::span<const Entry> entries, const Slots& slots) {
  Footprint total;
  for (const Entry& entry : entries) {
    if (entry.home == Home::kDevice) total.device_bytes += entry.extent_bytes();
    if (entry.home == Home::kRam) total.ram_bytes += entry.extent_bytes();
    if (entry.home == Home::kDisk) total.disk_bytes += entry.extent_bytes();
  }
  for (const SlotClass& group : slots[0]) total.ram_bytes += group.bytes * group.count;
  for (const SlotClass& group : slots[1]) total.device_bytes += group.bytes * group.count;
  return total;
}

}  // namespace headrace
