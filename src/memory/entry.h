#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

// The vocabulary that a plan shares with the Store and the Pager. Nothing here allocates.
namespace headrace {

// Where an entry stays between uses.
enum class Home : uint8_t {
  kDevice,
  kRam,
  kDisk,
  kFile,  // A range of someone else's file, such as the user's weights or a checkpoint.
  kNone,  // It is never used, as whoever needs it computes it again.
};

constexpr bool is_memory(Home home) { return home == Home::kDevice || home == Home::kRam; }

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
  int32_t file_pieces = 1;  // The ranges that it is joined from, if its home is a file.

  // What the entry takes at home, where each part starts on a disk page.
  int64_t extent_bytes() const;
  // What any one part takes away from home.
  int64_t slot_bytes() const;
  std::vector<int64_t> first_parts() const;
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
  if (home == Home::kNone) return false;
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

// The index of an entry's class, or the number of classes if none fits.
size_t slot_class_of(const Entry& entry, std::span<const SlotClass> classes);

struct Footprint {
  int64_t ram_bytes = 0;
  int64_t device_bytes = 0;
  int64_t disk_bytes = 0;

  void add(Home home, int64_t bytes);
};

// Exactly what a Store and a Pager allocate.
Footprint footprint_of(std::span<const Entry> entries, const Slots& slots);

}  // namespace headrace
