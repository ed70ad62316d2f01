#pragma once

#include "kernels/cpu/matmul/byte_tile.h"
#include "kernels/cpu/matmul/gemm.h"

// A product with quantised weights, for any number of rows. A task takes a band of rows past a few
// panels, a part of their depth at a time, which stays in the first level of the cache while the
// next is fetched.
namespace headrace::cpu::HEADRACE_ISA {

// So few rows decode FP6 in registers, where more share a copy in bytes.
inline constexpr int kDecodingRows = std::min(4, kByteTileRows);

template <ByteSum Sum>
class QuantisedProduct {
 public:
  static int64_t most_rows(int64_t depth) {
    return kSharedScratchBytes / (2 * slabs_in(depth) * int64_t{sizeof(RoundedGroup)});
  }

  QuantisedProduct(const QuantisedProductArgs& args, int64_t first_row, int64_t rows)
      : args_(args), first_row_(first_row), row_tiles_(rows, kByteTileRows) {}

  void run() const {
    parallel_for(row_tiles_.count(), [&](int64_t row_tile) { round_row_tile(row_tile); });
    parallel_for(bands_ * tasks_, [&](int64_t task) { multiply(task / tasks_, task % tasks_); });
  }

 private:
  static constexpr int64_t kTaskColumns = kMaxPanels * kPanelColumns;
  static constexpr int64_t kBandRowTiles = 96 / kByteTileRows;
  static constexpr int64_t kLeadBytes = 2048;
  static constexpr ByteSum kWideSum = Sum == ByteSum::kPairs ? ByteSum::kWidePairs : Sum;

  RoundedGroup* left_of(int64_t row_tile) const {
    return left_ + row_tiles_.first_row(row_tile) * 2 * slabs_;
  }

  int64_t column_of(int64_t task, int64_t panel) const {
    return (task * task_step_ + panel * panel_step_) * kPanelColumns;
  }

  void round_row_tile(int64_t row_tile) const {
    const int64_t rows = row_tiles_.rows(row_tile);
    const int wide_offset = kWideSum == ByteSum::kWidePairs ? 0 : kWideOffset;
    const int offset = format_ == WeightFormat::kInt8 ? wide_offset : kNarrowOffset;
    for (int64_t row = 0; row < rows; ++row) {
      const Bf16* from = row_of<Bf16>(args_.a, first_row_ + row_tiles_.first_row(row_tile) + row);
      RoundedGroup* to = left_of(row_tile) + row;
      for (int64_t at = 0; at < slabs_ * kSlabDepth; at += kGroupDepth, to += rows) {
        round_group(from + at, args_.a.cols - at, offset, unit_of(format_), *to);
      }
    }
  }

  // Each row tile, and expanding too, fetches a share of what comes after these slabs.
  void look_ahead(ByteProduct& product, const uint8_t* panels, int64_t first, int64_t share,
                  int64_t shares) const {
    const int64_t bytes = slab_bytes(format_);
    const int64_t next_task = task_step_ * panel_bytes_;
    int64_t next = first + product.slabs < slabs_ ? (first + product.slabs) * bytes : next_task;
    // The 16 rows of an MXFP4 panel lie one after the other, so no part of it comes first.
    if (format_ == WeightFormat::kMxfp4) next = next_task + first * bytes;
    if (!expands_ && row_tiles_.count() == 1) next = kLeadBytes;
    product.ahead = panels + next + product.slabs * bytes * share / shares;
    product.ahead_stride = panel_step_ * panel_bytes_;
    product.ahead_step = bytes / 2 / shares;
    product.ahead_lines = ceil_div(product.ahead_step, kLineBytes);
  }

  void multiply_row_tile(const ByteProduct& product, int64_t rows, int64_t panels) const {
    if (expands_) {
      multiply_byte_panels<WeightFormat::kInt8, Sum, kByteTileRows>(product, rows, panels);
    } else if (format_ == WeightFormat::kInt8) {
      multiply_byte_panels<WeightFormat::kInt8, kWideSum, kByteTileRows>(product, rows, panels);
    } else {
      multiply_byte_panels<WeightFormat::kFp6, Sum, kDecodingRows>(product, rows, panels);
    }
  }

  void multiply(int64_t band, int64_t task) const {
    alignas(64) float totals[kBandRowTiles * kByteTileRows * kTaskColumns];
    alignas(64) uint8_t expanded[kMaxPanels][kMostExpandedSlabs * kExpandedSlabBytes];
    const int64_t begin = row_tiles_.count() * band / bands_;
    const int64_t end = row_tiles_.count() * (band + 1) / bands_;
    const auto totals_of = [&](int64_t row_tile) {
      return totals + (row_tiles_.first_row(row_tile) - row_tiles_.first_row(begin)) * kTaskColumns;
    };
    std::fill(totals, totals_of(end), 0.0F);
    const int64_t panels = std::min(width_, ceil_div(panels_ - task * task_step_, panel_step_));
    for (int64_t panel = 0; format_ == WeightFormat::kMxfp4 && panel < panels; ++panel) {
      const int64_t bytes = kPanelColumns * args_.a.cols / kGroupDepth;
      const uint8_t* next =
          args_.weights.scales + column_of(task + 1, panel) / kPanelColumns * bytes;
      for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(next + at, 0, 2);
    }
    const uint8_t* stored = args_.weights.data + task * task_step_ * panel_bytes_;
    const int64_t step = !expands_ && row_tiles_.count() == 1 ? slabs_ : kMostExpandedSlabs;
    const int64_t shares = end - begin + (expands_ ? 1 : 0);
    for (int64_t first = 0; first < slabs_; first += step) {
      ByteProduct product{
          .panels = expands_ ? expanded[0] : stored + first * slab_bytes(format_),
          .panel_stride = expands_ ? int64_t{sizeof(expanded[0])} : panel_step_ * panel_bytes_,
          .slabs = std::min(step, slabs_ - first)};
      for (int64_t panel = 0; expands_ && panel < panels; ++panel) {
        look_ahead(product, stored + panel * panel_step_ * panel_bytes_, first, 0, shares);
        for (int64_t at = 0; at < 2 * product.slabs * product.ahead_step; at += kLineBytes) {
          __builtin_prefetch(product.ahead + at, 0, 2);
        }
        expand(args_.weights, column_of(task, panel), first, product.slabs, expanded[panel]);
      }
      for (int64_t row_tile = begin; row_tile < end; ++row_tile) {
        const int64_t rows = row_tiles_.rows(row_tile);
        product.left = left_of(row_tile) + 2 * first * rows;
        product.totals = totals_of(row_tile);
        look_ahead(product, stored, first, shares - (end - row_tile), shares);
        multiply_row_tile(product, rows, panels);
      }
    }
    const Epilogue epilogue{args_.out, args_.addend, args_.bias};
    for (int64_t row_tile = begin; row_tile < end; ++row_tile) {
      const int64_t rows = row_tiles_.rows(row_tile);
      float* total = totals_of(row_tile);
      for (int64_t panel = 0; panel < panels; ++panel, total += rows * kPanelColumns) {
        const int64_t col = column_of(task, panel);
        const Corner corner{first_row_ + row_tiles_.first_row(row_tile), rows, col,
                            std::min(kPanelColumns, args_.out.cols - col)};
        epilogue.add<kPanelColumns>(total, corner);
        epilogue.write<kPanelColumns>(total, corner);
      }
    }
  }

  const QuantisedProductArgs& args_;
  const int64_t first_row_;
  const RowTiles row_tiles_;
  const WeightFormat format_ = args_.weights.format;
  const bool expands_ = format_ == WeightFormat::kMxfp4 ||
                        (format_ == WeightFormat::kFp6 && args_.a.rows > kDecodingRows);
  const int64_t slabs_ = slabs_in(args_.a.cols);
  const int64_t panels_ = ceil_div(args_.out.cols, kPanelColumns);
  const int64_t panel_bytes_ = quantised_bytes(format_, kPanelColumns, args_.a.cols);
  const int64_t bands_ = ceil_div(row_tiles_.count(), kBandRowTiles);
  const int64_t width_ =
      panels_ * bands_ < int64_t{2} * kMaxPanels * thread_count() ? 1 : kMaxPanels;
  const int64_t tasks_ = ceil_div(panels_, width_);
  // As in FewRows: one row tile reads a few long streams, and more take neighbouring panels.
  const int64_t task_step_ = row_tiles_.count() == 1 ? 1 : width_;
  const int64_t panel_step_ = row_tiles_.count() == 1 ? tasks_ : 1;
  RoundedGroup* const left_ = reinterpret_cast<RoundedGroup*>(shared_scratch());
};

template <ByteSum Sum>
void multiply_in_groups(const QuantisedProductArgs& args) {
  const int64_t rows = args.a.rows;
  const int64_t groups = ceil_div(rows, QuantisedProduct<Sum>::most_rows(args.a.cols));
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t first = rows * group / groups;
    QuantisedProduct<Sum>(args, first, rows * (group + 1) / groups - first).run();
  }
}

inline void multiply_quantised(const QuantisedProductArgs& args) {
#ifdef CPU_CAPABILITY_AVX2
  multiply_in_groups<ByteSum::kPairs>(args);
#elif defined(CPU_CAPABILITY_AVX512) && !defined(__AVX512BF16__)
  const bool decodes = args.weights.format == WeightFormat::kFp6 && args.a.rows <= kDecodingRows;
  if (__builtin_cpu_supports("avx512vnni") && (!decodes || __builtin_cpu_supports("avx512vbmi"))) {
    multiply_in_groups<ByteSum::kFours>(args);
  } else {
    multiply_in_groups<ByteSum::kPairs>(args);
  }
#else
  multiply_in_groups<ByteSum::kFours>(args);
#endif
}

}  // namespace headrace::cpu::HEADRACE_ISA
