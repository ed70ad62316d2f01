#include "memory/entry.h"

#include <algorithm>

#include "base/sizes.h"

namespace headrace {

int64_t Entry::extent_bytes() const {
  return round_up(bytes, kDiskPageBytes) + (max_parts - 1) * kDiskPageBytes;
}

int64_t Entry::slot_bytes() const {
  // A range of a file starts anywhere, so reading it can take one disk page more. Each further
  // range also ends anywhere.
  return round_up(part_bytes, kDiskPageBytes) +
         (home == Home::kFile ? (2 * file_pieces - 1) * kDiskPageBytes : 0);
}

std::vector<int64_t> Entry::first_parts() const {
  std::vector<int64_t> sizes(bytes / part_bytes, part_bytes);
  if (bytes % part_bytes != 0) sizes.push_back(bytes % part_bytes);
  return sizes;
}

size_t slot_class_of(const Entry& entry, std::span<const SlotClass> classes) {
  return std::ranges::lower_bound(classes, entry.slot_bytes(), {}, &SlotClass::bytes) -
         classes.begin();
}

void Footprint::add(Home home, int64_t bytes) {
  if (home == Home::kDevice) device_bytes += bytes;
  if (home == Home::kRam) ram_bytes += bytes;
  if (home == Home::kDisk) disk_bytes += bytes;
}

Footprint footprint_of(std::span<const Entry> entries, const Slots& slots) {
  Footprint total;
  for (const Entry& entry : entries) total.add(entry.home, entry.extent_bytes());
  for (const SlotClass& group : slots[0]) total.ram_bytes += group.bytes * group.count;
  for (const SlotClass& group : slots[1]) total.device_bytes += group.bytes * group.count;
  return total;
}

}  // namespace headrace
