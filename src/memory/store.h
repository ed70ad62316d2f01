#pragma once

#include <filesystem>

#include "device/device.h"
#include "memory/arena.h"
#include "memory/budget.h"
#include "memory/entry.h"

namespace headrace {

// Owns the room of every large tensor: one arena of exact size on the host, one on the device, and
// one preallocated scratch file. All of it is claimed at construction, so a run that starts does
// not run out later. The Store knows where things are; only the Pager moves them.
//
// Not thread-safe. It must outlive its Pager.
class Store {
 public:
  // A part at home: `data` if that is in memory, else a range of `file`.
  struct Place {
    int64_t bytes = 0;
    std::byte* data = nullptr;
    const File* file = nullptr;
    int64_t offset = 0;
  };

  struct SlotBuffers {
    int64_t bytes = 0;
    std::vector<std::byte*> buffers;
  };

  // `scratch_folder` is touched only if an entry's home is the disk.
  Store(std::vector<Entry> entries, const Slots& slots, Device& device, Budget& ram, Budget& vram,
        const std::filesystem::path& scratch_folder);

  const std::vector<Entry>& entries() const { return entries_; }
  const std::vector<Place>& parts(EntryId id) const { return parts_[id]; }
  const std::vector<SlotBuffers>& slots(Side side) const {
    return slots_[static_cast<size_t>(side)];
  }

  // Cuts an entry into parts of these sizes. While a Pager exists, go through Pager::divide.
  void divide(EntryId id, std::span<const int64_t> part_bytes);

 private:
  std::vector<Entry> entries_;
  std::vector<Arena> arenas_;  // By Side.
  std::unique_ptr<const File> scratch_;
  std::vector<Place> extents_;
  std::vector<std::vector<Place>> parts_;
  std::array<std::vector<SlotBuffers>, 2> slots_;
};

}  // namespace headrace
