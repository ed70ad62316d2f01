#pragma once

#include "table/array_file.h"
#include "table/cached_rows.h"
#include "table/card_reader.h"

namespace headrace {

struct TableOptions {
  // What the table may hold. With less than its size it lives on disk, behind a cache. By default,
  // half of what is free.
  std::optional<int64_t> ram_bytes;
  std::optional<int64_t> capacity;            // The rows that it can grow to, which `append` needs.
  std::optional<std::filesystem::path> disk;  // For scratch. By default, the user's cache.
  DiskFactory make_disk = make_disk_backend;
};

// Rows that live in RAM or on disk, and are indexed like a tensor's. It owns them: the tensor or
// the file that it is made from never changes.
//
// Indices are integers of any shape on any device, and negative ones count from the end. One that
// is out of range throws IndexError before anything has changed. Threads may share a table as they
// would a tensor. A forked child may read it: in RAM as it was at the fork, and on disk, through a
// cache of its own, until it changes.
class Table {
 public:
  // Each throws InputError if `ram_bytes` is too little for even a cache. This one is zeros.
  Table(Shape shape, at::ScalarType type, const TableOptions& options);
  Table(const Tensor& rows, const TableOptions& options);
  Table(const ArrayFile& array, const TableOptions& options);
  ~Table();
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;

  // The least `ram_bytes` for so many rows.
  static int64_t least_ram_bytes(int64_t rows, int64_t row_bytes);

  int64_t size() const { return size_; }
  int64_t capacity() const { return home_.rows; }
  int64_t row_bytes() const { return home_.row_bytes; }
  at::ScalarType type() const { return type_; }
  // Of so many rows, or of the rows at indices of this shape.
  Shape shape_of(at::IntArrayRef leading) const;
  bool is_in_ram() const { return cache_ == nullptr; }
  bool has_changed() const { return changes_ > 0; }
  int64_t ram_bytes() const { return ram_bytes_; }
  const TableCounters& counters() const { return counters_; }

  // The indices as a contiguous int64 vector on the host, none of them negative.
  Tensor checked(const Tensor& indices) const;

  // By default onto the device of the indices. An NVIDIA card reads the rows itself, on its
  // current stream.
  Tensor gather(const Tensor& indices, std::optional<c10::Device> device = std::nullopt);
  // Calls use(item, row) for each of `rows`, in no fixed order, and copies nothing.
  void look_at(std::span<const int64_t> rows,
               const std::function<void(int64_t, const std::byte*)>& use);
  // Starts reading rows that will soon be used.
  void prefetch(const Tensor& indices);

  // `values` are converted and broadcast. Where an index comes twice, the last is kept.
  void write(const Tensor& indices, const Tensor& values);
  // As index_add_.
  void add(const Tensor& indices, const Tensor& values, const c10::Scalar& alpha = 1);
  // Once the table is full, each new row replaces the oldest. Returns where they went.
  Tensor append(const Tensor& values);
  // The row that the next append to a full table replaces. A copy of a ring needs it too.
  int64_t oldest_row();
  void set_oldest_row(int64_t row);

  // Calls use(rows) on a few megabytes at a time, from the oldest row to the newest.
  void scan(const std::function<void(const Tensor&)>& use);
  // Writes the rows in that order as .npy or safetensors, whole or not at all.
  void save(const std::filesystem::path& path);
  // Writes the cache's changes to the scratch file, where a forked child can read them.
  void flush();
  // A table on disk gets a new cache. Nothing else may use it meanwhile.
  void resize_cache(int64_t ram_bytes);

 private:
  // `items` is absent where it would be all of them, in order.
  using Use = std::function<void(const Tensor& slots, const Tensor& items)>;

  void describe(Shape shape, const TableOptions& options);
  void open_cache();
  void end_filling();
  void copy_columns(const ArrayFile& array);
  // In a forked child, it first replaces the parent's.
  CachedRows* own_cache();
  void visit(const Tensor& rows, RowAccess access, const Use& use);
  void replace(const Tensor& rows, const Tensor& values);
  Tensor rows_for(const Tensor& indices, const Tensor& values) const;

  Shape row_shape_;
  at::ScalarType type_;
  int64_t ram_bytes_ = 0;
  std::atomic<int64_t> size_ = 0;
  // As this process has counted them, and for a table on disk as its maker has.
  std::atomic<int64_t> changes_ = 0;
  std::shared_ptr<std::atomic<int64_t>> makers_changes_;
  bool is_ring_ = false;
  std::mutex ring_mutex_;
  int64_t oldest_row_ = 0;
  int maker_process_ = 0;
  int cache_process_ = 0;
  RowHome home_;
  TableCounters counters_;
  Region memory_;  // All rows, or the cache's slots.
  Tensor slots_;   // The same as bytes: [rows, row_bytes].
  std::unique_ptr<CardReader> cards_ = std::make_unique<CardReader>();
  std::unique_ptr<CachedRows> cache_;
};

}  // namespace headrace
