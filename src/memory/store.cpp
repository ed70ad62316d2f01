#include "memory/store.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {

Store::Store(std::vector<Entry> entries, Slots slots, Device& device, Budget& ram, Budget& vram,
             const std::filesystem::path& scratch_folder)
    : entries_(std::move(entries)),
      slots_(std::move(slots)),
      attached_(entries_.size()),
      parts_(entries_.size()) {
  const Footprint size = footprint_of(entries_, slots_);
  ram.charge(size.ram_bytes, "tensors");
  vram.charge(size.device_bytes, "tensors");
  if (size.disk_bytes > 0) {
    scratch_ = std::make_unique<const File>(File::scratch(scratch_folder, File::Caching::kDirect));
    scratch_->preallocate(size.disk_bytes);
  }
  arenas_.emplace_back(device.allocate_host(size.ram_bytes), size.ram_bytes, kDiskPageBytes);
  arenas_.emplace_back(device.allocate(size.device_bytes), size.device_bytes, kDiskPageBytes);

  int64_t scratch_offset = 0;
  for (EntryId id = 0; id < std::ssize(entries_); ++id) {
    const Entry& entry = entries_[id];
    HEADRACE_CHECK(entry.part_bytes > 0, "Store: {} is empty", entry.name);
    Place& extent = extents_.emplace_back();
    if (entry.home == Home::kDisk) {
      extent = {.file = scratch_.get(), .offset = scratch_offset};
      scratch_offset += entry.extent_bytes();
    } else if (entry.home == Home::kRam || entry.home == Home::kDevice) {
      extent.data = arenas_[entry.home == Home::kDevice ? 1 : 0].allocate(entry.extent_bytes());
    }
    divide(id, entry.first_parts());
  }

  for (size_t side = 0; side < slots_.size(); ++side) {
    for (const SlotClass& group : slots_[side]) {
      std::generate_n(std::back_inserter(slot_buffers_[side]), group.count,
                      [&] { return arenas_[side].allocate(group.bytes); });
    }
  }
}

void Store::attach(EntryId id, std::shared_ptr<const File> file, int64_t offset) {
  const Entry& entry = entries_.at(id);
  HEADRACE_CHECK(entry.home == Home::kFile, "Store: {} has a home already", entry.name);
  extents_[id] = {.file = file.get(), .offset = offset};
  attached_[id] = std::move(file);
  divide(id, entry.first_parts());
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
    const int64_t step = entry.home == Home::kFile ? bytes : round_up(bytes, kDiskPageBytes);
    place.offset += step;
    if (place.data != nullptr) place.data += step;
  }
}

}  // namespace headrace
