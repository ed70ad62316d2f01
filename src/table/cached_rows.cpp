#include "table/cached_rows.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/sizes.h"

namespace headrace {
namespace {

constexpr int64_t kMostSlots = int64_t{1} << 30;
// Longer lists of slots would take memory and gain nothing.
constexpr int64_t kMostRowsAtOnce = int64_t{1} << 18;
constexpr int kMostOpenHints = 4;

int64_t buffer_bytes_for(int64_t row_bytes, int64_t ram_bytes) {
  return std::max(RowTransfers::least_buffer_bytes(row_bytes),
                  round_down(std::min(ram_bytes / 16, 32 * kMiB), kDiskPageBytes));
}

// The marks of changed rows, and the buffer with its lists.
int64_t overhead_bytes(int64_t rows, int64_t buffer_bytes) {
  return rows / 8 + buffer_bytes / 4 * 5;
}

int32_t slots_for(const RowHome& home, int64_t ram_bytes) {
  const int64_t room =
      ram_bytes - overhead_bytes(home.rows, buffer_bytes_for(home.row_bytes, ram_bytes));
  return static_cast<int32_t>(std::clamp(room / (home.row_bytes + RowCache::kBytesPerSlot),
                                         RowCache::kLeastSlots, kMostSlots));
}

}  // namespace

int64_t CachedRows::least_ram_bytes(int64_t rows, int64_t row_bytes) {
  const int64_t parts = overhead_bytes(rows, RowTransfers::least_buffer_bytes(row_bytes)) +
                        RowCache::kLeastSlots * (row_bytes + RowCache::kBytesPerSlot);
  return parts / 8 * 9;
}

CachedRows::CachedRows(RowHome& home, int64_t ram_bytes, TableCounters& counters,
                       std::function<void()> before_change)
    : home_(home),
      counters_(counters),
      before_change_(std::move(before_change)),
      transfers_(home.row_bytes, buffer_bytes_for(home.row_bytes, ram_bytes), home.make_disk(),
                 counters),
      cache_(slots_for(home, ram_bytes)),
      memory_(map_host_memory(cache_.slots() * home.row_bytes)) {}

CachedRows::~CachedRows() { closing_ = true; }

void CachedRows::visit(std::span<const int64_t> rows, RowAccess access, const Use& use) {
  const Request request{rows, access, use};
  std::vector<int64_t> items(rows.size());
  std::iota(items.begin(), items.end(), 0);
  std::unique_lock disk(disk_mutex_, std::defer_lock);
  std::unique_lock cache(cache_mutex_);
  if (access == RowAccess::kRead || home_.scratch.file) serve_hits(request, items);
  if (items.empty()) return;
  cache.unlock();
  disk.lock();
  cache.lock();
  if (access != RowAccess::kRead) claim_scratch();
  serve_hits(request, items);

  std::ranges::sort(items, {}, [&](int64_t item) { return std::pair(rows[item], item); });
  const int64_t most = std::min(cache_.most_demanded(), kMostRowsAtOnce);
  for (std::span<const int64_t> left = items; !left.empty();) {
    size_t count = std::min<size_t>(left.size(), most);
    while (count < left.size() && rows[left[count]] == rows[left[count - 1]]) ++count;
    serve_misses(request, left.first(count));
    left = left.subspan(count);
  }
}

void CachedRows::serve_hits(const Request& request, std::vector<int64_t>& items) {
  constexpr size_t kAhead = 16;
  std::vector<int64_t> slots;
  std::vector<int64_t> hits;
  size_t missed = 0;
  for (size_t at = 0; at < items.size(); ++at) {
    if (at + kAhead < items.size()) cache_.prefetch(request.rows[items[at + kAhead]]);
    const int32_t slot = cache_.find(request.rows[items[at]]);
    if (slot == RowCache::kAbsent) {
      items[missed++] = items[at];
      continue;
    }
    cache_.note_use(slot);
    if (request.access != RowAccess::kRead) cache_.set_dirty(slot, true);
    slots.push_back(slot);
    hits.push_back(items[at]);
  }
  items.resize(missed);
  if (hits.empty()) return;
  counters_.hits += std::ssize(hits);
  if (request.access != RowAccess::kRead) before_change_();
  request.use(slots, hits);
}

void CachedRows::serve_misses(const Request& request, std::span<const int64_t> items) {
  std::vector<int64_t> rows;
  std::vector<int64_t> places;  // Each item's, first among `rows` and then among the slots.
  for (const int64_t item : items) {
    if (rows.empty() || rows.back() != request.rows[item]) rows.push_back(request.rows[item]);
    places.push_back(std::ssize(rows) - 1);
  }
  bring_in(rows, false, [&](std::span<const int32_t> slots) {
    if (request.access != RowAccess::kReplace) read(rows, slots);
    for (int64_t& place : places) place = slots[place];
    request.use(places, items);
  });
  if (request.access == RowAccess::kRead) return;
  for (const int64_t slot : places) cache_.set_dirty(static_cast<int32_t>(slot), true);
}

void CachedRows::bring_in(std::span<const int64_t> rows, bool awaited,
                          const std::function<void(std::span<const int32_t>)>& use) {
  std::vector<int32_t> slots(rows.size());
  for (int32_t& slot : slots) slot = cache_.take();
  try {
    write_back(slots);
    before_change_();
    for (const int32_t slot : slots) cache_.vacate(slot);
    use(slots);
  } catch (...) {
    for (const int32_t slot : slots) cache_.give_back(slot);
    throw;
  }
  for (size_t i = 0; i < slots.size(); ++i) cache_.fill(slots[i], rows[i], awaited);
  counters_.misses += std::ssize(rows);
}

void CachedRows::read(std::span<const int64_t> rows, std::span<const int32_t> slots) {
  std::vector<RowPlace> from_source;
  std::vector<RowPlace> from_scratch;
  for (size_t i = 0; i < rows.size(); ++i) {
    const RowPlace place{rows[i], data_in(slots[i])};
    if (home_.scratch.file && home_.is_in_scratch[place.row]) {
      from_scratch.push_back(place);
    } else if (place.row < home_.source_rows) {
      from_source.push_back(place);
    } else {
      std::memset(place.data, 0, home_.row_bytes);
    }
  }
  transfers_.read(home_.source, from_source);
  transfers_.read(home_.scratch, from_scratch);
}

void CachedRows::write_back(std::span<const int32_t> slots) {
  std::vector<RowPlace> places;
  for (const int32_t slot : slots) {
    if (cache_.is_dirty(slot)) places.push_back({cache_.row_in(slot), data_in(slot)});
  }
  std::ranges::sort(places, {}, &RowPlace::row);
  transfers_.write(home_.scratch, places);
  for (const RowPlace& place : places) home_.is_in_scratch[place.row] = true;
  for (const int32_t slot : slots) cache_.set_dirty(slot, false);
}

void CachedRows::claim_scratch() {
  if (home_.scratch.file) return;
  const std::filesystem::path folder = choose_scratch(cache_folder(), home_.scratch_folder);
  std::error_code ignored;
  create_directories(folder, ignored);
  const int64_t bytes = round_up(home_.rows * home_.row_bytes, kDiskPageBytes);
  if (const int64_t free_bytes = volume_of(folder).free_bytes; free_bytes < bytes) {
    refuse("{}: too little disk: the table needs {}, but {} is free", folder.string(),
           format_size(bytes), format_size(free_bytes));
  }
  auto file = std::make_shared<const File>(File::scratch(folder, File::Caching::kDirect));
  file->preallocate(bytes);
  home_.is_in_scratch.resize(home_.rows);
  home_.scratch = {std::move(file)};
}

void CachedRows::prefetch(std::vector<int64_t> rows) {
  if (open_hints_ >= kMostOpenHints) return;
  ++open_hints_;
  reader_.post([this, rows = std::move(rows)]() mutable {
    try {
      read_ahead(std::move(rows));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
    --open_hints_;
    open_hints_.notify_all();
  });
}

void CachedRows::read_ahead(std::vector<int64_t> rows) {
  std::ranges::sort(rows);
  rows.erase(std::ranges::unique(rows).begin(), rows.end());
  rows.resize(std::min(std::ssize(rows), cache_.most_awaited()));
  const std::scoped_lock disk(disk_mutex_);
  std::unique_lock cache(cache_mutex_);
  std::erase_if(rows, [this](int64_t row) {
    const int32_t slot = cache_.find(row);
    if (slot != RowCache::kAbsent) cache_.await(slot);
    return slot != RowCache::kAbsent;
  });
  for (std::span<const int64_t> left = rows; !left.empty() && !closing_;) {
    const auto part = left.first(std::min<size_t>(left.size(), kMostRowsAtOnce));
    bring_in(part, true, [&](std::span<const int32_t> slots) {
      cache.unlock();
      const auto lock_again = c10::make_scope_exit([&] { cache.lock(); });
      read(part, slots);
    });
    left = left.subspan(part.size());
  }
}

void CachedRows::flush() {
  for (int open = open_hints_; open > 0; open = open_hints_) open_hints_.wait(open);
  const std::scoped_lock lock(disk_mutex_, cache_mutex_);
  std::vector<int32_t> slots;
  for (int64_t first = 0; cache_.dirty_count() > 0; first += kMostRowsAtOnce) {
    slots.resize(std::min(kMostRowsAtOnce, cache_.slots() - first));
    std::iota(slots.begin(), slots.end(), first);
    write_back(slots);
  }
}

}  // namespace headrace
