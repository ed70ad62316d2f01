#include "memory/store.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {

Store::Store(std::vector<Entry> entries, const Slots& slots, Device& device, Budget& ram,
             Budget& vram, const std::filesystem::path& scratch_folder)
    : entries_(std::move(entries)), parts_(entries_.size()) {
  const Footprint size = footprint_of(entries_, slots);
  ram.charge(size.ram_bytes, "tensors");
  vram.charge(size.device_bytes, "tensors");
  if (size.disk_bytes > 0) {
    scratch_ = std::make_unique<const File>(File::scratch(scratch_folder, File::Caching::kDirect));
    scratch_->preallocate(size.disk_bytes);
  }
  arenas_.emplace_back(device.allocate_host(size.ram_bytes), size.ram_bytes, kBlockBytes);
  arenas_.emplace_back(device.allocate(size.device_bytes), size.device_bytes, kBlockBytes);

  int64_t scratch_offset = 0;
  for (EntryId id = 0; id < std::ssize(entries_); ++id) {
    const Entry& entry = entries_[id];
    HEADRACE_CHECK(entry.part_bytes > 0, "Store: {} is empty", entry.name);
    Place& extent = extents_.emplace_back();
    if (entry.home == Home::kSource) {
      extent = {.file = entry.source.get(), .offset = entry.source_offset};
    } else if (entry.home == Home::kDisk) {
      extent = {.file = scratch_.get(), .offset = scratch_offset};
      scratch_offset += entry.extent_bytes();
    } else {
      extent.data = arenas_[entry.home == Home::kDevice ? 1 : 0].allocate(entry.extent_bytes());
    }
    std::vector<int64_t> part_bytes(entry.bytes / entry.part_bytes, entry.part_bytes);
    if (entry.bytes % entry.part_bytes != 0) part_bytes.push_back(entry.bytes % entry.part_bytes);
    divide(id, part_bytes);
  }

  for (size_t side = 0; side < slots.size(); ++side) {
    for (const SlotClass& group : slots[side]) {
      std::vector<std::byte*> buffers(group.count);
      std::ranges::generate(buffers, [&] { return arenas_[side].allocate(group.bytes); });
      slots_[side].push_back({group.bytes, std::move(buffers)});
    }
  }
}

void Store::divide(EntryId id, std::span<const int64_t> part_bytes) {
  const Entry& entry = entries_[id];
  const auto allowed = [&](int64_t bytes) { return bytes > 0 && bytes <= entry.part_bytes; };
  HEADRACE_CHECK(std::ssize(part_bytes) <= entry.max_parts &&
                     std::ranges::all_of(part_bytes, allowed) &&
                     std::reduce(part_bytes.begin(), part_bytes.end()) <= entry.bytes,
                 "Store: {} has no room for these {} parts", entry.name, part_bytes.size());
  parts_[id].clear();
  Place place = extents_[id];
  for (const int64_t bytes : part_bytes) {
    place.bytes = bytes;
    parts_[id].push_back(place);
    const int64_t step = entry.home == Home::kSource ? bytes : round_up(bytes, kBlockBytes);
    place.offset += step;
    if (place.data != nullptr) place.data += step;
  }
}

}  // namespace headrace
