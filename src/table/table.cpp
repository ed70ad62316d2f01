#include "table/table.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <fmt/ranges.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/sizes.h"
#include "base/system.h"
#include "io/atomic_folder.h"
#include "ops/row_copy.h"
#include "ops/selfcheck/gpu_kernels.h"
#include "table/distinct_rows.h"

namespace headrace {
namespace {

constexpr int64_t kMostTableBytes = int64_t{1} << 46;
constexpr int64_t kMostRowBytes = kGiB;

// Forked children see the same one.
std::shared_ptr<std::atomic<int64_t>> shared_counter() {
  void* page =
      mmap(nullptr, kDiskPageBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) fail("the system refused {} of memory", format_size(kDiskPageBytes));
  return {new (page) std::atomic<int64_t>(), [](void* start) { munmap(start, kDiskPageBytes); }};
}

int64_t rows_per_part(int64_t row_bytes) { return ceil_div(4 * kMiB, row_bytes + 64); }

Tensor view_indices(std::span<const int64_t> indices) {
  return view_memory(const_cast<std::byte*>(std::as_bytes(indices).data()), std::ssize(indices),
                     at::kLong, c10::kCPU);
}

// malloc maps a large result afresh each time, and its small pages would cost more than the copy.
Tensor new_result(int64_t rows, int64_t row_bytes, c10::Device device) {
  Tensor result = at::empty({rows, row_bytes}, at::dtype(at::kByte).device(device));
  if (device.is_cpu() && result.numel() >= 32 * kMiB) {
    auto* data = static_cast<std::byte*>(result.data_ptr());
    madvise(data + -reinterpret_cast<uintptr_t>(data) % kDiskPageBytes,
            round_down(result.numel() - kDiskPageBytes, kDiskPageBytes), MADV_HUGEPAGE);
  }
  return result;
}

// Asks the card for two numbers, and not for all.
bool are_rows_on_card(const Tensor& indices, int64_t rows) {
  if (indices.is_cpu() || indices.scalar_type() != at::kLong || indices.numel() == 0) return false;
  const auto [least, most] = indices.aminmax();
  return least.ge(0).logical_and_(most.lt(rows)).item<bool>();
}

}  // namespace

int64_t Table::least_ram_bytes(int64_t rows, int64_t row_bytes) {
  return std::min(rows * row_bytes, CachedRows::least_ram_bytes(rows, row_bytes));
}

void Table::describe(Shape shape, const TableOptions& options) {
  if (shape.empty()) refuse("a table needs at least one dimension");
  const int64_t capacity = options.capacity.value_or(shape[0]);
  auto row_bytes = static_cast<double>(c10::elementSize(type_));
  row_shape_.assign(shape.begin() + 1, shape.end());
  for (const int64_t extent : row_shape_) row_bytes *= static_cast<double>(extent);
  if (std::ranges::min(shape) < 0 || row_bytes == 0 || row_bytes > kMostRowBytes ||
      row_bytes * static_cast<double>(capacity) > kMostTableBytes) {
    refuse("a table cannot be {} {}: a row takes from 1 byte to {}, and all up to {}",
           name_of(type_), shape_of(capacity), format_size(kMostRowBytes),
           format_size(kMostTableBytes));
  }
  if (capacity < shape[0]) refuse("a capacity of {} is less than the {} rows", capacity, shape[0]);
  home_ = {.rows = capacity,
           .row_bytes = static_cast<int64_t>(row_bytes),
           .scratch_folder = options.disk,
           .make_disk = options.make_disk};
  size_ = shape[0];
  is_ring_ = options.capacity.value_or(0) > 0;
  maker_process_ = getpid();
  const int64_t bytes = capacity * home_.row_bytes;
  ram_bytes_ = std::min(options.ram_bytes ? *options.ram_bytes : available_ram_bytes() / 2, bytes);
  if (const int64_t least = least_ram_bytes(capacity, home_.row_bytes); ram_bytes_ < least) {
    refuse("{} of RAM is too little for this table\n  The smallest that works is ram=\"{}KiB\".",
           format_size(ram_bytes_), ceil_div(least, kKiB));
  }
  if (ram_bytes_ < bytes) {
    makers_changes_ = shared_counter();
    open_cache();
    return;
  }
  // A file's rows are read in whole disk pages.
  memory_ = map_host_memory(bytes + 2 * kDiskPageBytes);
  slots_ =
      view_memory(memory_.get(), bytes, at::kByte, c10::kCPU).view({capacity, home_.row_bytes});
}

void Table::open_cache() {
  cache_ = std::make_unique<CachedRows>(home_, ram_bytes_, counters_, [this] { cards_->wait(); });
  cache_process_ = getpid();
  memory_ = cache_->memory();
  slots_ = view_memory(memory_.get(), cache_->slots() * row_bytes(), at::kByte, c10::kCPU)
               .view({-1, row_bytes()});
}

// What a constructor writes is no change.
void Table::end_filling() {
  flush();
  changes_ = 0;
  if (makers_changes_) *makers_changes_ = 0;
}

Table::Table(Shape shape, at::ScalarType type, const TableOptions& options) : type_(type) {
  describe(std::move(shape), options);
}

Table::Table(const Tensor& rows, const TableOptions& options)
    : Table(rows.sizes().vec(), rows.scalar_type(), options) {
  for (int64_t first = 0; first < size(); first += rows_per_part(row_bytes())) {
    const int64_t end = std::min(first + rows_per_part(row_bytes()), size());
    replace(at::arange(first, end, at::kLong), rows.slice(0, first, end));
  }
  end_filling();
}

Table::Table(const ArrayFile& array, const TableOptions& options)
    : Table(array.shape, array.type, options) {
  if (size() == 0) return;
  if (array.column_major) {
    copy_columns(array);
  } else if (is_in_ram()) {
    const int64_t bytes = size() * row_bytes();
    DiskQueue(options.make_disk()).read_now(*array.file, array.offset, memory_.get(), bytes);
    counters_.read_bytes += bytes;
  } else {
    home_.source = {array.file, array.offset};
    home_.source_rows = size();
  }
}

// A child has neither the threads nor the card that the destructors would wait for.
Table::~Table() {
  if (cache_process_ != getpid()) std::ignore = cache_.release();
  if (maker_process_ != getpid()) std::ignore = cards_.release();
}

void Table::copy_columns(const ArrayFile& array) {
  const File file = array.file->buffered();
  const auto value_bytes = static_cast<int64_t>(c10::elementSize(type_));
  std::vector<int64_t> reversed;
  for (int64_t dim = std::ssize(array.shape) - 1; dim >= 0; --dim) reversed.push_back(dim);
  for (int64_t first = 0; first < size(); first += rows_per_part(row_bytes())) {
    const int64_t count = std::min(rows_per_part(row_bytes()), size() - first);
    const Shape shape = shape_of(count);
    const Tensor columns = at::empty(Shape(shape.rbegin(), shape.rend()), type_);
    auto* data = static_cast<std::byte*>(columns.data_ptr());
    for (int64_t col = 0; col < row_bytes() / value_bytes; ++col) {
      file.read(array.offset + (col * size() + first) * value_bytes,
                data + col * count * value_bytes, count * value_bytes);
    }
    replace(at::arange(first, first + count, at::kLong), columns.permute(reversed));
  }
  end_filling();
}

Shape Table::shape_of(at::IntArrayRef leading) const {
  Shape shape = leading.vec();
  shape.insert(shape.end(), row_shape_.begin(), row_shape_.end());
  return shape;
}

CachedRows* Table::own_cache() {
  if (is_in_ram() || cache_process_ == getpid()) return cache_.get();
  if (cache_->has_unwritten_changes()) {
    refuse("this table was forked with changes in its cache\n  Call flush() before workers start.");
  }
  std::ignore = cache_.release();
  std::ignore = std::exchange(cards_, std::make_unique<CardReader>()).release();
  open_cache();
  return cache_.get();
}

Tensor Table::checked(const Tensor& indices) const {
  const at::ScalarType type = indices.scalar_type();
  if (!c10::isIntegralType(type, false)) refuse("indices must be integers, not {}", name_of(type));
  Tensor rows = indices.to(c10::kCPU, at::kLong).contiguous().view(-1);
  const int64_t count = size();
  bool from_the_end = false;
  for (const int64_t& row : indices_in(rows)) {
    if (row >= 0 && row < count) continue;
    if (row < -count || row >= count) {
      throw IndexError(
          fmt::format("index {} (at position {}) is out of range for a table of {} rows", row,
                      &row - rows.data_ptr<int64_t>(), count));
    }
    from_the_end = true;
  }
  return from_the_end ? rows.remainder(count) : rows;
}

void Table::visit(const Tensor& rows, RowAccess access, const Use& use) {
  if (rows.numel() == 0) return;
  CachedRows* cache = own_cache();
  if (access != RowAccess::kRead) {
    if (maker_process_ != getpid()) refuse("only the process that made a table may change it");
    ++changes_;
    if (makers_changes_) ++*makers_changes_;
    cards_->wait();
  }
  if (cache == nullptr) {
    use(rows, {});
    return;
  }
  cache->visit(indices_in(rows), access,
               [&](auto slots, auto items) { use(view_indices(slots), view_indices(items)); });
  // A child's cache has old rows and the scratch file new ones, so it would get a mixture.
  if (maker_process_ != getpid() && *makers_changes_ != changes_) {
    refuse(
        "this table on disk has changed since the worker started\n  Read it in the process that "
        "changes it, or start workers anew after flush().");
  }
}

Tensor Table::gather(const Tensor& indices, std::optional<c10::Device> device) {
  const c10::Device to = device.value_or(indices.device());
  const bool reads_itself = is_nvidia(to);
  const bool stays = reads_itself && is_in_ram() && are_rows_on_card(indices, size());
  const Tensor rows = stays ? indices.flatten() : checked(indices);
  const Tensor out = new_result(rows.numel(), row_bytes(), reads_itself ? to : c10::kCPU);
  visit(rows, RowAccess::kRead, [&](const Tensor& slots, const Tensor& items) {
    reads_itself ? cards_->gather(memory_, slots_, slots, out, items)
                 : copy_rows(slots_, slots, out, items);
  });
  return out.to(to).view(type_).view(shape_of(indices.sizes()));
}

void Table::look_at(std::span<const int64_t> rows,
                    const std::function<void(int64_t, const std::byte*)>& use) {
  visit(checked(view_indices(rows)), RowAccess::kRead,
        [&](const Tensor& slots, const Tensor& items) {
          const int64_t* own = data_or_null<int64_t>(items);
          for (int64_t i = 0; const int64_t slot : indices_in(slots)) {
            use(own != nullptr ? own[i] : i, memory_.get() + slot * row_bytes());
            ++i;
          }
        });
}

void Table::prefetch(const Tensor& indices) {
  if (is_in_ram() && !indices.is_cpu()) return;
  const Tensor rows = checked(indices);
  const std::span<const int64_t> all = indices_in(rows);
  if (CachedRows* cache = own_cache()) cache->prefetch({all.begin(), all.end()});
}

Tensor Table::rows_for(const Tensor& indices, const Tensor& values) const {
  const Shape shape = shape_of(indices.sizes());
  if (!at::is_expandable_to(values.sizes(), shape)) {
    refuse("expected values of shape {}, got {}", shape, values.sizes().vec());
  }
  return values.to(c10::kCPU, type_)
      .expand(shape)
      .contiguous()
      .view({indices.numel(), element_count(row_shape_)});
}

void Table::replace(const Tensor& rows, const Tensor& values) {
  // A dimension of one may have any stride, which a view as bytes does not take.
  const Tensor typed = rows_for(rows, values);
  const Tensor bytes = view_memory(static_cast<std::byte*>(typed.data_ptr()),
                                   rows.numel() * row_bytes(), at::kByte, c10::kCPU)
                           .view({rows.numel(), row_bytes()});
  const DistinctRows distinct(indices_in(rows));
  const Tensor last = view_indices(distinct.last_items);
  visit(view_indices(distinct.rows), RowAccess::kReplace,
        [&](const Tensor& slots, const Tensor& items) {
          copy_rows(bytes, items.defined() ? last.index_select(0, items) : last, slots_, slots);
        });
}

void Table::write(const Tensor& indices, const Tensor& values) {
  replace(checked(indices), rows_for(indices, values).view(shape_of(indices.numel())));
}

void Table::add(const Tensor& indices, const Tensor& values, const c10::Scalar& alpha) {
  const Tensor terms = rows_for(indices, values);
  visit(checked(indices), RowAccess::kChange, [&](const Tensor& slots, const Tensor& items) {
    slots_.view(type_).index_add_(0, slots, items.defined() ? terms.index_select(0, items) : terms,
                                  alpha);
  });
}

Tensor Table::append(const Tensor& values) {
  if (!is_ring_) refuse("this table has no room for a row\n  Give it a capacity.");
  if (values.dim() == 0 || values.sizes().slice(1) != at::IntArrayRef(row_shape_)) {
    refuse("expected a batch of rows, such as {} for one, got {}", shape_of(1),
           values.sizes().vec());
  }
  const std::scoped_lock lock(ring_mutex_);
  const int64_t count = values.size(0);
  const int64_t end = oldest_row_ + size() + count;
  Tensor rows = at::arange(end - count, end, at::kLong).remainder_(capacity());
  replace(rows, values);
  size_ = std::min(size() + count, capacity());
  oldest_row_ = (end - size()) % capacity();
  return rows;
}

int64_t Table::oldest_row() {
  const std::scoped_lock lock(ring_mutex_);
  return oldest_row_;
}

void Table::set_oldest_row(int64_t row) {
  const std::scoped_lock lock(ring_mutex_);
  if (row != 0 && (row < 0 || row >= size() || size() < capacity())) {
    refuse("row {} cannot be the oldest of {} in a ring of {}", row, size(), capacity());
  }
  oldest_row_ = row;
}

void Table::scan(const std::function<void(const Tensor&)>& use) {
  const std::scoped_lock lock(ring_mutex_);
  for (int64_t first = 0; first < size(); first += rows_per_part(row_bytes())) {
    const int64_t end = std::min(first + rows_per_part(row_bytes()), size());
    use(gather(at::arange(first, end, at::kLong).add_(oldest_row_).remainder_(size())));
  }
}

void Table::save(const std::filesystem::path& path) {
  const std::filesystem::path folder = absolute(path).parent_path();
  if (!is_directory(folder)) refuse("{}: no such folder", folder.string());
  const std::string header = array_header(path, shape_of(size()), type_);
  replace_file(path, [&](const File& file) {
    file.append(header);
    scan([&](const Tensor& rows) {
      file.append({static_cast<const char*>(rows.data_ptr()), rows.nbytes()});
    });
  });
}

void Table::flush() {
  if (CachedRows* cache = own_cache()) cache->flush();
}

void Table::resize_cache(int64_t ram_bytes) {
  if (is_in_ram()) return;
  flush();
  cache_.reset();
  cards_ = std::make_unique<CardReader>();
  memory_.reset();
  ram_bytes_ =
      std::clamp(ram_bytes, least_ram_bytes(capacity(), row_bytes()), capacity() * row_bytes());
  open_cache();
}

}  // namespace headrace
