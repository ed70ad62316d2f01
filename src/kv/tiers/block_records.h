#pragma once

#include "io/file.h"
#include "kv/tier.h"

namespace headrace {

// The file that says what each slot of a disk tier holds. docs/kv-cache.md has its format.
//
// A record is written after its block and checks itself, so nothing needs flushing: what a kill or
// a power cut tears is a miss. Threads may work on different slots at once. Only write() throws.
class BlockRecords {
 public:
  struct Summary {
    Slot slot = 0;
    BlockKey key;
    uint64_t last_use = 0;
  };

  BlockRecords(const std::filesystem::path& path, int64_t layers);

  static int64_t record_bytes(int64_t layers);

  // Drops the records from `slots` on, and returns the others that are whole.
  std::vector<Summary> scan(int64_t slots) const;
  // Fills in the checksums, if the slot's record is whole and has the move's key and tokens.
  bool read(BlockMove& move) const;
  void write(const BlockMove& move, uint64_t use) const;
  void note_use(Slot slot, uint64_t use) const;
  void erase(Slot slot) const;

 private:
  using Words = std::vector<uint64_t>;

  // Empty unless it is whole.
  Words read_words(Slot slot) const;
  void try_to_write(Slot slot, int64_t word, uint64_t value) const;

  File file_;
  int64_t bytes_;
};

}  // namespace headrace
