#include "kv/tiers/disk_tier.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/system.h"
#include "base/trace.h"
#include "plan/hardware/machine.h"

namespace headrace {
namespace {

constexpr int kCacheVersion = 1;
constexpr int64_t kObjectBytes = 2 * kMiB;
constexpr int64_t kMostUnaskedBytes = 32 * kGiB;
constexpr int64_t kMaxDiskSlots = int64_t{1} << 24;

int64_t bytes_on_disk(const CacheGroup& group) {
  return group.slot_bytes() + BlockRecords::record_bytes(group.layers);
}

std::filesystem::path make_private_folder(const std::filesystem::path& folder) {
  std::error_code error;
  create_directories(folder.parent_path(), error);
  if (error || (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST)) {
    refuse("--kv-dir: cannot make {}: {}", folder.string(),
           error ? error.message() : describe_errno(errno));
  }
  struct stat status{};
  if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      status.st_uid != geteuid()) {
    refuse("--kv-dir: {} is not a folder of this user's", folder.string());
  }
  chmod(folder.c_str(), 0700);
  return folder;
}

}  // namespace

DiskCacheSite stored_site(const std::filesystem::path& parent, const CacheGroup& group) {
  const std::filesystem::path folder =
      parent / fmt::format("kv-v{}-{}", kCacheVersion, group.name());
  std::error_code missing;
  const uintmax_t size = file_size(folder / "blocks", missing);
  const int64_t slots = missing ? 0 : static_cast<int64_t>(size) / group.slot_bytes();
  return {folder, std::max<int64_t>(kObjectBytes / group.layer_bytes, 1), slots,
          slots * bytes_on_disk(group)};
}

std::vector<DiskCacheSite> find_disk_cache(const std::filesystem::path& parent,
                                           std::optional<int64_t> bytes,
                                           const CacheLayout& layout) {
  const auto claim_of = [&](const CacheGroup& group) {
    const int64_t apart = group.kind == CacheGroup::Kind::kState ? layout.state_period() : 1;
    return static_cast<double>(bytes_on_disk(group)) / static_cast<double>(apart);
  };
  std::vector<DiskCacheSite> sites;
  int64_t held = 0;
  int64_t least = 0;
  double claims = 0;
  for (const CacheGroup& group : layout.groups) {
    held += sites.emplace_back(stored_site(parent, group)).max_bytes;
    least += sites.back().shelf_slots * bytes_on_disk(group);
    claims += claim_of(group);
  }
  const Volume volume = volume_of(sites[0].folder);
  if (volume.in_memory) {
    refuse("--kv-dir: {} is in RAM (tmpfs)\n  Name a folder on an SSD.", parent.string());
  }
  if (bytes.value_or(least) < least) {
    refuse("--kv-size is too small for this model\n  The smallest that works is {}MiB.",
           ceil_div(least, kMiB));
  }
  const int64_t usual =
      std::clamp((volume.free_bytes + held) / 4, least, std::max(kMostUnaskedBytes, least));
  for (size_t index = 0; index < sites.size(); ++index) {
    DiskCacheSite& site = sites[index];
    const CacheGroup& group = layout.groups[index];
    const double share =
        static_cast<double>(bytes.value_or(usual) - least) * (claim_of(group) / claims);
    const auto more = static_cast<int64_t>(share / static_cast<double>(bytes_on_disk(group)));
    // Without a size, a cache is never cut.
    const int64_t slots = std::max(site.shelf_slots + more, bytes ? 0 : site.max_slots);
    site.max_slots = round_down(std::min(slots, kMaxDiskSlots), site.shelf_slots);
    site.max_bytes = site.max_slots * bytes_on_disk(group);
  }
  return sites;
}

DiskTier::DiskTier(const DiskCacheSite& site, BlockPool above, DiskQueue& disk)
    : Tier(0),
      site_(site),
      above_(std::move(above)),
      disk_(disk),
      lock_(make_private_folder(site.folder), site.folder,
            "another process uses this KV cache\n  Give each its own --kv-dir."),
      blocks_(File::reopen_private(site.folder / "blocks", File::Caching::kDirect)),
      records_(site.folder / "records", above_.group.layers) {
  read_index();
}

void DiskTier::read_index() {
  const int64_t block_bytes = above_.group.slot_bytes();
  const int64_t slots =
      round_down(std::min(blocks_.size_bytes() / block_bytes, site_.max_slots), site_.shelf_slots);
  std::vector<BlockRecords::Summary> whole = records_.scan(slots);
  blocks_.truncate(slots * block_bytes);
  std::ranges::stable_sort(whole, {}, &BlockRecords::Summary::last_use);
  index().grow(slots);
  const std::vector<Slot> all = index().take(slots);
  for (const BlockRecords::Summary& record : whole) {
    index().publish(record.slot, record.key);
    index().unpin(record.slot);
    // The count is not checked, so it may be anything.
    if (record.last_use < uint64_t{1} << 48) uses_ = record.last_use;
  }
  for (const Slot slot : all) {
    if (index().is_pinned(slot)) index().unpin(slot);
  }
}

int64_t DiskTier::offset_of(int64_t layer, Slot slot) const {
  const int64_t object = slot / site_.shelf_slots * above_.group.layers + layer;
  return (object * site_.shelf_slots + slot % site_.shelf_slots) * above_.group.layer_bytes;
}

void DiskTier::load(std::span<BlockMove> moves, int64_t layer, Done done) {
  const auto start = [&](std::span<BlockMove> run, int64_t /*layer*/, Done ended) {
    const int64_t bytes = std::ssize(run) * above_.group.layer_bytes;
    disk_.read(blocks_, offset_of(layer, run[0].slot), above_.at(layer, run[0].above), bytes,
               [this, run, layer, bytes, ended = std::move(ended),
                start_seconds = now_seconds()](const std::exception_ptr& error) {
                 trace_span(Track::kDiskRead, "KV blocks", start_seconds, bytes);
                 checker_.post([this, run, layer, ended, was_read = !error] {
                   for (BlockMove& move : run) {
                     if (!was_read || above_.checksum_of(move, layer) != move.checksums[layer]) {
                       move.fail();
                     }
                   }
                   ended();
                 });
               });
  };
  for_each_run(moves, layer, layer + 1, site_.shelf_slots, std::move(done), start);
}

// On a full disk the cache stays as large as it is.
void DiskTier::make_room(int64_t slots) {
  const int64_t block_bytes = above_.group.slot_bytes();
  try {
    while (index().free_slots() < slots && index().slots() < site_.max_slots) {
      const int64_t grown = index().slots() + site_.shelf_slots;
      blocks_.preallocate(grown * block_bytes, index().slots() * block_bytes);
      index().grow(grown);
    }
  } catch (const Error&) {
    note_trouble(std::current_exception());
  }
}

void DiskTier::store(std::span<BlockMove> moves, Done done) {
  writer_.post([this, moves, done = std::move(done)] {
    for (BlockMove& move : moves) {
      records_.erase(move.slot);
      for (int64_t layer = 0; layer < above_.group.layers; ++layer) {
        move.checksums.push_back(above_.checksum_of(move, layer));
      }
    }
    write_blocks(moves, [this, moves, done] {
      writer_.post([this, moves, done] {
        write_records(moves);
        done();
      });
    });
  });
}

void DiskTier::write_blocks(std::span<BlockMove> moves, Done done) {
  const auto start = [&](std::span<BlockMove> run, int64_t layer, Done ended) {
    const int64_t bytes = std::ssize(run) * above_.group.layer_bytes;
    disk_.write(blocks_, offset_of(layer, run[0].slot), above_.at(layer, run[0].above), bytes,
                [this, run, bytes, ended = std::move(ended),
                 start_seconds = now_seconds()](const std::exception_ptr& error) {
                  trace_span(Track::kDiskWrite, "KV blocks", start_seconds, bytes);
                  if (error) {
                    note_trouble(error);
                    std::ranges::for_each(run, &BlockMove::fail);
                  }
                  ended();
                });
  };
  for_each_run(moves, 0, above_.group.layers, site_.shelf_slots, std::move(done), start);
}

void DiskTier::write_records(std::span<BlockMove> moves) {
  for (BlockMove& move : moves | std::views::reverse) {
    try {
      if (!move.failed) records_.write(move, ++uses_);
    } catch (const Error&) {
      note_trouble(std::current_exception());
      move.fail();
    }
  }
}

void DiskTier::note_use(std::span<const Slot> slots) {
  writer_.post([this, used = std::vector(slots.begin(), slots.end())] {
    for (const Slot slot : used) records_.note_use(slot, ++uses_);
  });
}

void DiskTier::note_trouble(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& cause) {
    const std::scoped_lock lock(trouble_mutex_);
    if (trouble_.empty()) trouble_ = fmt::format("some KV blocks are not kept: {}", cause.what());
  }
}

std::string DiskTier::trouble() const {
  const std::scoped_lock lock(trouble_mutex_);
  return trouble_;
}

}  // namespace headrace
