#pragma once

#include <atomic>

#include "base/region.h"
#include "io/disk_queue.h"

namespace headrace {

// Rows of one size, end to end from `offset` on.
struct RowFile {
  std::shared_ptr<const File> file;
  int64_t offset = 0;
};

struct RowPlace {
  int64_t row = 0;
  std::byte* data = nullptr;
};

// Any thread may read them.
struct TableCounters {
  std::atomic<int64_t> hits = 0;    // Indices whose row was in the cache.
  std::atomic<int64_t> misses = 0;  // Rows that were brought into it.
  std::atomic<int64_t> transfers = 0;
  std::atomic<int64_t> read_bytes = 0;
  std::atomic<int64_t> written_bytes = 0;
};

// Moves scattered rows between a file and memory. Neighbours are merged into one transfer, and the
// drive is given a buffer's worth of those at once. Rows must be distinct and in rising order.
//
// For one thread at a time. Failures are thrown as the disk queue's are.
class RowTransfers {
 public:
  static int64_t least_buffer_bytes(int64_t row_bytes);

  RowTransfers(int64_t row_bytes, int64_t buffer_bytes, std::unique_ptr<DiskBackend> backend,
               TableCounters& counters);

  void read(const RowFile& from, std::span<const RowPlace> places);
  // A disk page that the rows do not fill is read first. The file must end on a whole disk page.
  void write(const RowFile& to, std::span<const RowPlace> places);

 private:
  // What the buffer holds at one time.
  struct Batch {
    std::vector<DiskExtent> extents;
    std::vector<std::span<const RowPlace>> rows;  // Of each extent.
  };

  // Takes as many of `places` as fit off their front.
  Batch next_batch(const RowFile& file, std::span<const RowPlace>& places, int64_t alignment,
                   int64_t most_gap_bytes) const;
  // Calls copy(in the buffer, in memory) for each row of one of a batch's extents.
  template <class Copy>
  void for_each_row(const Batch& batch, size_t number, const RowFile& file, const Copy& copy) const;
  void transfer(const RowFile& file, bool write, const std::vector<DiskExtent>& extents,
                const ExtentHandler& on_whole = {});

  int64_t row_bytes_;
  int64_t buffer_bytes_;
  Region buffer_;
  DiskQueue queue_;
  TableCounters& counters_;
};

}  // namespace headrace
