#include "table/row_transfers.h"

#include <cstring>

#include "base/sizes.h"
#include "base/system.h"
#include "base/trace.h"

namespace headrace {
namespace {

// An SSD reads about this much in the time that one more request would take.
constexpr int64_t kMostGapBytes = 8 * kKiB;
// Longer transfers would leave the drive's queue too short.
constexpr int64_t kMostMergedBytes = 256 * kKiB;

}  // namespace

int64_t RowTransfers::least_buffer_bytes(int64_t row_bytes) {
  return round_up(row_bytes, kDiskPageBytes) + 16 * kDiskPageBytes;
}

RowTransfers::RowTransfers(int64_t row_bytes, int64_t buffer_bytes,
                           std::unique_ptr<DiskBackend> backend, TableCounters& counters)
    : row_bytes_(row_bytes),
      buffer_bytes_(buffer_bytes),
      buffer_(map_host_memory(buffer_bytes)),
      queue_(std::move(backend)),
      counters_(counters) {}

RowTransfers::Batch RowTransfers::next_batch(const RowFile& file, std::span<const RowPlace>& places,
                                             int64_t alignment, int64_t most_gap_bytes) const {
  Batch batch;
  DiskExtent* last = nullptr;
  for (; !places.empty(); places = places.subspan(1)) {
    const int64_t begin = file.offset + places.front().row * row_bytes_;
    const int64_t start = round_down(begin, alignment);
    const int64_t gap = last != nullptr ? start - last->offset - last->bytes : 0;
    // Extents never share a disk page, as two writes of it would undo each other.
    const bool merges =
        last != nullptr && (gap < 0 || (gap <= most_gap_bytes && last->bytes < kMostMergedBytes));
    DiskExtent extent{start, last != nullptr ? last->data + last->bytes : buffer_.get()};
    if (merges) extent = *last;
    extent.needed_bytes = begin + row_bytes_ - extent.offset;
    extent.bytes = round_up(extent.needed_bytes, alignment);
    if (extent.data - buffer_.get() + extent.bytes > buffer_bytes_) break;
    if (!merges) {
      extent.number = batch.extents.size();
      last = &batch.extents.emplace_back();
      batch.rows.push_back(places.first(0));
    }
    *last = extent;
    batch.rows.back() = {batch.rows.back().data(), batch.rows.back().size() + 1};
  }
  return batch;
}

template <class Copy>
void RowTransfers::for_each_row(const Batch& batch, size_t number, const RowFile& file,
                                const Copy& copy) const {
  const DiskExtent& extent = batch.extents[number];
  for (const RowPlace& place : batch.rows[number]) {
    copy(extent.data + (file.offset + place.row * row_bytes_ - extent.offset), place.data);
  }
}

void RowTransfers::transfer(const RowFile& file, bool write, const std::vector<DiskExtent>& extents,
                            const ExtentHandler& on_whole) {
  if (extents.empty()) return;
  const double start_seconds = now_seconds();
  queue_.transfer_now(*file.file, write, extents, on_whole);
  int64_t bytes = 0;
  for (const DiskExtent& extent : extents) bytes += extent.bytes;
  counters_.transfers += std::ssize(extents);
  (write ? counters_.written_bytes : counters_.read_bytes) += bytes;
  trace_span(write ? Track::kDiskWrite : Track::kDiskRead, "rows", start_seconds, bytes);
}

void RowTransfers::read(const RowFile& from, std::span<const RowPlace> places) {
  while (!places.empty()) {
    const Batch batch = next_batch(from, places, from.file->sector_bytes(), kMostGapBytes);
    transfer(from, false, batch.extents, [&](const DiskExtent& extent) {
      for_each_row(batch, extent.number, from, [this](const std::byte* buffered, std::byte* row) {
        std::memcpy(row, buffered, row_bytes_);
      });
    });
  }
}

void RowTransfers::write(const RowFile& to, std::span<const RowPlace> places) {
  while (!places.empty()) {
    Batch batch = next_batch(to, places, kDiskPageBytes, 0);
    std::vector<DiskExtent> unfilled;
    for (DiskExtent& extent : batch.extents) {
      extent.needed_bytes = extent.bytes;
      if (std::ssize(batch.rows[extent.number]) * row_bytes_ < extent.bytes) {
        unfilled.push_back(extent);
      }
    }
    transfer(to, false, unfilled);
    for (const DiskExtent& extent : batch.extents) {
      for_each_row(batch, extent.number, to, [this](std::byte* buffered, const std::byte* row) {
        std::memcpy(buffered, row, row_bytes_);
      });
    }
    transfer(to, true, batch.extents);
  }
}

}  // namespace headrace
