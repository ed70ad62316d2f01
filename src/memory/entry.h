#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "io/file.h"

// The vocabulary that a plan shares with the Store and the Pager. Nothing here allocates.
namespace headrace {

// Where an entry stays between uses. kSource is a read-only range of one of the user's files.
enum class Home : uint8_t { kDevice, kRam, kDisk, kSource };

// The memory in which a use wants its bytes. On a CPU both mean the host.
enum class Side : uint8_t { kHost, kDevice };

enum class Access : uint8_t {
  kRead,
  kConsume,  // Read for the last time: the contents are dropped afterwards.
  kWrite,    // Overwrite whole: nothing is fetched.
  kUpdate,
};

using EntryId = int32_t;

// A large tensor. It is paged in parts, such as micro-batches or slices of a long vector. At first
// all parts but the last have `part_bytes`.
struct Entry {
  std::string name;
  Home home = Home::kRam;
  int64_t bytes = 0;
  int64_t part_bytes = 0;  // No part is ever larger.
  int32_t max_parts = 1;
  std::shared_ptr<const File> source = nullptr;  // With the offset, for Home::kSource.
  int64_t source_offset = 0;

  // What the entry takes at home, where each part starts on a block.
  int64_t extent_bytes() const;
  // What any one part takes away from home.
  int64_t slot_bytes() const;
};

struct Use {
  EntryId entry = 0;
  int32_t part = 0;
  Access access = Access::kRead;
  Side side = Side::kDevice;
};

// Whether a use on `use_side` of an entry at `home` takes a slot on `slot_side`. Bytes between the
// disk and the device pass through a host slot.
constexpr bool needs_slot(Home home, Side use_side, Side slot_side) {
  if (slot_side == Side::kDevice) return use_side == Side::kDevice && home != Home::kDevice;
  return home != Home::kRam && (use_side == Side::kHost || home != Home::kDevice);
}

// Buffers of one size, for parts that are away from home.
struct SlotClass {
  int64_t bytes = 0;
  int64_t count = 0;
};

// Indexed by Side, and ascending in size. A part goes to the first class that fits its entry.
using Slots = std::array<std::vector<SlotClass>, 2>;

struct Footprint {
  int64_t ram_bytes = 0;
  int64_t device_bytes = 0;
  int64_t disk_bytes = 0;
};

// Exactly what a Store and a Pager allocate.
Footprint footprint_of(std::span<const Entry> entries, const Slots& slots);

}  // namespace headrace
