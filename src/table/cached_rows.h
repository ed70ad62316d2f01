#pragma once

#include "base/worker.h"
#include "table/row_cache.h"
#include "table/row_transfers.h"

namespace headrace {

// Where rows are on disk. The source is only ever read: a row that changes moves to a scratch file.
// Rows that are in neither are zeros.
struct RowHome {
  int64_t rows = 0;
  int64_t row_bytes = 0;
  RowFile source;
  int64_t source_rows = 0;
  std::optional<std::filesystem::path> scratch_folder;  // By default, the user's cache.
  DiskFactory make_disk = make_disk_backend;
  // These two come with the first change, when the room for all rows is claimed.
  RowFile scratch;
  std::vector<bool> is_in_scratch;
};

enum class RowAccess : uint8_t { kRead, kChange, kReplace };

// Rows on disk behind a cache in memory. Changes are written back when their rows leave it.
//
// Thread-safe. A failed transfer is thrown, and loses no row. The home and the counters must
// outlive it.
class CachedRows {
 public:
  // The items of a request whose rows are in these slots of memory(). `items` is rising for each
  // row.
  using Use = std::function<void(std::span<const int64_t> slots, std::span<const int64_t> items)>;

  static int64_t least_ram_bytes(int64_t rows, int64_t row_bytes);

  // `before_change` is called before slots are written, while nothing else can use them.
  CachedRows(RowHome& home, int64_t ram_bytes, TableCounters& counters,
             std::function<void()> before_change);
  ~CachedRows();
  CachedRows(const CachedRows&) = delete;
  CachedRows& operator=(const CachedRows&) = delete;

  const Region& memory() const { return memory_; }
  int64_t slots() const { return cache_.slots(); }
  // It takes no lock, so that a forked child may ask.
  bool has_unwritten_changes() const { return cache_.dirty_count() > 0; }

  // Gives `use` each item once, and all items of one row in one call: first what is cached, and
  // then the rest in the order of the file.
  void visit(std::span<const int64_t> rows, RowAccess access, const Use& use);
  // A hint. It brings in as many as half of the cache holds, while cached rows can still be used.
  // Failures are left for the visit to meet.
  void prefetch(std::vector<int64_t> rows);
  // Waits for the hints, and writes all changes to the scratch file.
  void flush();

 private:
  struct Request {
    std::span<const int64_t> rows;
    RowAccess access;
    const Use& use;
  };

  // Leaves the items that missed.
  void serve_hits(const Request& request, std::vector<int64_t>& items);
  void serve_misses(const Request& request, std::span<const int64_t> items);
  void read_ahead(std::vector<int64_t> rows);
  // Calls `use` with a vacant slot for each of the rising `rows`, which then belongs to that row.
  void bring_in(std::span<const int64_t> rows, bool awaited,
                const std::function<void(std::span<const int32_t>)>& use);
  void read(std::span<const int64_t> rows, std::span<const int32_t> slots);
  void write_back(std::span<const int32_t> slots);
  void claim_scratch();
  std::byte* data_in(int64_t slot) const { return memory_.get() + slot * home_.row_bytes; }

  RowHome& home_;
  TableCounters& counters_;
  std::function<void()> before_change_;
  // Only its holder changes which rows are cached. It is taken before the other.
  std::mutex disk_mutex_;
  std::mutex cache_mutex_;
  RowTransfers transfers_;
  RowCache cache_;
  Region memory_;
  std::atomic<int> open_hints_ = 0;
  std::atomic<bool> closing_ = false;
  Workers reader_{1};
};

}  // namespace headrace
