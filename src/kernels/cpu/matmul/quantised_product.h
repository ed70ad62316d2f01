#pragma once

#include "kernels/cpu/matmul/grouped_product.h"

// A product with quantised weights, for any number of rows. Weights in slabs or in rows are
// multiplied as bytes. A run stays in the first level of the cache while the next is fetched.
namespace headrace::cpu::HEADRACE_ISA {

class ByteMultiplier final : public Multiplier {
 public:
  explicit ByteMultiplier(const QuantisedProductArgs& args)
      : Multiplier(kByteTileRows, 2 * slabs_in(args.a.cols) * int64_t{sizeof(RoundedGroup)}),
        weights_(args.weights) {
    with_format<Storage::kSlabs, Storage::kRows>(weights_.format, [&]<WeightFormat Format>() {
      // One row tile decodes narrow codes in registers, where more share a copy in bytes.
      const bool decodes = kDecodes<Format> && args.a.rows <= kByteTileRows;
      with_byte_sum(decodes, [&]<ByteSum Sum>() { choose_tile<Format, Sum>(decodes); });
    });
  }

  int preparation() const override { return -1 - offset_ - static_cast<int>(256 / unit_); }

  Tasking choose(const Grid& grid) const override {
    const bool is_small = grid.panels * grid.bands < int64_t{2} * kMaxPanels * thread_count();
    const int64_t run_depth = streams(grid) ? slabs_ : kMostExpandedSlabs;
    return {is_small ? 1 : kMaxPanels, grid.tiles.count() == 1, slabs_, run_depth};
  }

  void prepare(const Grid& grid, int64_t row_tile, int64_t row, int64_t rows) const override {
    const Bf16* from = grid.input<Bf16>(row_tile, row);
    RoundedGroup* to = grid.prepared<RoundedGroup>(row_tile) + row;
    for (int64_t at = 0; at < slabs_ * kSlabDepth; at += kGroupDepth, to += rows) {
      round_group(from + at, grid.a.cols - at, offset_, unit_, *to);
    }
  }

  void multiply(const Run& run) const override {
    alignas(64) uint8_t expanded[kMaxPanels][kMostExpandedSlabs * kExpandedSlabBytes];
    const uint8_t* stored = weights_.data + run.first_panel * panel_bytes_;
    const int64_t stride = run.panel_step * panel_bytes_;
    // Each row tile, and expanding too, fetches a share of what comes after these slabs.
    const int64_t shares = run.end - run.begin + (expand_ != nullptr ? 1 : 0);
    const int64_t step = slab_bytes_ / 2 / shares;
    const uint8_t* next = stored + next_offset(run);
    ByteProduct product{.panels = stored + run.first * slab_bytes_,
                        .panel_stride = stride,
                        .slabs = run.depth,
                        .ahead_stride = stride,
                        .ahead_lines = ceil_div(step, kLineBytes),
                        .ahead_step = step};
    if (expand_ != nullptr) {
      if (run.first == 0 && is_in_rows_) prefetch_next_scales(run);
      for (int64_t panel = 0; panel < run.panels; ++panel) {
        for (int64_t at = 0; at < 2 * run.depth * step; at += kLineBytes) {
          __builtin_prefetch(next + panel * stride + at, 0, 2);
        }
        expand_(weights_, run.column_of(panel), run.first, run.depth, expanded[panel]);
      }
      product.panels = expanded[0];
      product.panel_stride = sizeof(expanded[0]);
    }
    for (int64_t row_tile = run.begin; row_tile < run.end; ++row_tile) {
      const int64_t rows = run.rows_of(row_tile);
      product.left = run.grid.prepared<RoundedGroup>(row_tile) + 2 * run.first * rows;
      product.totals = run.totals_of(row_tile);
      product.ahead = next + run.depth * slab_bytes_ * (shares - (run.end - row_tile)) / shares;
      if (run.is_last && run.grid.rows > 1) run.prefetch(row_tile);
      tile_(product, rows, run.panels);
      run.finish(row_tile);
    }
  }

 private:
  static constexpr int64_t kLeadBytes = 2048;

  template <WeightFormat Format>
  // NOLINTNEXTLINE(modernize-avoid-c-style-cast): it takes the template argument for one.
  static constexpr bool kDecodes = storage_of(Format) == Storage::kSlabs && !is_wide(Format);

  template <WeightFormat Format, ByteSum Sum>
  void choose_tile(bool decodes) {
    if constexpr (is_wide(Format)) {
      constexpr ByteSum kSum = Sum == ByteSum::kPairs ? ByteSum::kWidePairs : Sum;
      tile_ = multiply_byte_panels<Format, kSum, kByteTileRows>;
      if (kSum == ByteSum::kWidePairs) offset_ = 0;
    } else if (!decodes) {
      tile_ = multiply_byte_panels<kExpandedFormat, Sum, kByteTileRows>;
      expand_ = expand<Format>;
    } else if constexpr (kDecodes<Format>) {
      tile_ = multiply_byte_panels<Format, Sum, kByteTileRows>;
    }
  }

  // Whether each weight is read once, where it lies.
  bool streams(const Grid& grid) const { return expand_ == nullptr && grid.tiles.count() == 1; }

  // What to fetch during a run, from the start of its panels.
  int64_t next_offset(const Run& run) const {
    const int64_t next_task = run.task_step * panel_bytes_;
    if (streams(run.grid)) return kLeadBytes;
    // The 16 rows of such a panel lie one after the other, so no part of it comes first.
    if (is_in_rows_) return next_task + run.first * slab_bytes_;
    return run.is_last ? next_task : (run.first + run.depth) * slab_bytes_;
  }

  void prefetch_next_scales(const Run& run) const {
    const int64_t bytes = kPanelColumns * weights_.cols / kGroupDepth;
    for (int64_t panel = 0; panel < run.panels; ++panel) {
      const uint8_t* next =
          weights_.scales + (run.column_of(panel) / kPanelColumns + run.task_step) * bytes;
      for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(next + at, 0, 2);
    }
  }

  const QuantisedMatrix& weights_;
  const bool is_in_rows_ = storage_of(weights_.format) == Storage::kRows;
  const int64_t slabs_ = slabs_in(weights_.cols);
  const int64_t slab_bytes_ = slab_bytes(weights_.format);
  const int64_t panel_bytes_ = quantised_bytes(weights_.format, kPanelColumns, weights_.cols);
  const float unit_ = unit_of(weights_.format);
  int offset_ = offset_of(weights_.format);
  void (*tile_)(const ByteProduct&, int64_t rows, int64_t panels) = nullptr;
  decltype(&expand<kExpandedFormat>) expand_ = nullptr;
};

}  // namespace headrace::cpu::HEADRACE_ISA
