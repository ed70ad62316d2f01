#pragma once

#include "base/worker.h"
#include "io/disk_queue.h"
#include "io/folder_lock.h"
#include "kv/tiers/block_records.h"

namespace headrace {

// Where a lasting cache is, and how much of it may be used. Its slots are grouped in shelves: a
// layer of a shelf is one object of up to two megabytes, and the file grows by whole shelves.
struct DiskCacheSite {
  std::filesystem::path folder;  // For this version of the format, and this group.
  int64_t shelf_slots = 0;
  int64_t max_slots = 0;
  int64_t max_bytes = 0;
};

// One for each group. They share the size by what a long sequence leaves in them, and without one
// take a share of the free space. Touches nothing. Throws InputError if the folder is in RAM or too
// small.
std::vector<DiskCacheSite> find_disk_cache(const std::filesystem::path& parent,
                                           std::optional<int64_t> bytes, const CacheLayout& layout);
// With the slots that it has now, which may be none.
DiskCacheSite stored_site(const std::filesystem::path& parent, const CacheGroup& group);

// Blocks on disk, which outlast the process. They move straight from and to a pool in RAM, and each
// layer of each is checked on its way back. No transfer may be in flight at destruction.
class DiskTier final : public Tier {
 public:
  // Throws InputError if the folder cannot be made private, or another process uses it.
  DiskTier(const DiskCacheSite& site, BlockPool above, DiskQueue& disk);

  const char* name() const override { return "disk"; }
  bool vouch(BlockMove& move) override { return records_.read(move); }
  void load(std::span<BlockMove> moves, int64_t layer, Done done) override;
  void make_room(int64_t slots) override;
  void store(std::span<BlockMove> moves, Done done) override;
  void note_use(std::span<const Slot> slots) override;
  void note_damage(Slot slot) override { records_.erase(slot); }
  std::string trouble() const override;

 private:
  void read_index();
  int64_t offset_of(int64_t layer, Slot slot) const;
  void write_blocks(std::span<BlockMove> moves, Done done);
  void write_records(std::span<BlockMove> moves);
  void note_trouble(const std::exception_ptr& error);

  DiskCacheSite site_;
  BlockPool above_;
  DiskQueue& disk_;
  FolderLock lock_;
  File blocks_;
  BlockRecords records_;
  std::atomic<uint64_t> uses_{0};
  mutable std::mutex trouble_mutex_;
  std::string trouble_;
  // Apart, so that a restore's checks never stand behind a write's.
  Workers checker_{2};
  Workers writer_{1};
};

}  // namespace headrace
