#pragma once

#include "kernels/cpu/matmul/driver.h"

// A product with so few rows that the weights' trip from memory counts. A task takes some panels
// past all rows, and meanwhile fetches what comes next. It gives the bits that GemmPass does, so a
// token's result does not depend on what else is in its step.
namespace headrace::cpu::HEADRACE_ISA {

template <class T>
class FewRows final : public Multiplier {
 public:
  explicit FewRows(const GemmArgs& args)
      : Multiplier(kRowTileHeight, padded_for_panels(args.a.cols) * sizeof(Element)), args_(args) {}

  int preparation() const override { return sizeof(T); }

  // Wide tasks are a little quicker, but narrow ones may end more evenly.
  Tasking choose(const Grid& grid) const override {
    const int64_t threads = thread_count();
    const int64_t tiles = grid.tiles.count();
    const auto cost = [&](int64_t width) {
      return ceil_div(ceil_div(grid.panels, width), threads) * (width * 16 + tiles);
    };
    const int64_t width = std::ranges::min({3, 2, 1}, {}, cost);
    return {width, tiles == 1, depth_, pass_depth(grid.a.cols), /*has_passes=*/true};
  }

  void prepare(const Grid& grid, int64_t row_tile, int64_t row, int64_t rows) const override {
    put_in_row_tile(grid.input<T>(row_tile, row), grid.a.cols, row, rows,
                    grid.prepared<Element>(row_tile));
  }

  void multiply(const Run& run) const override {
    alignas(64) float sums[kRowTileHeight * kMaxPanels * kPanelColumns];
    PanelProduct<T> product = panels_of(run);
    for (int64_t row_tile = run.begin; row_tile < run.end; ++row_tile) {
      const int64_t rows = run.rows_of(row_tile);
      float* total = run.totals_of(row_tile);
      product.left = run.grid.prepared<Element>(row_tile) + run.first * rows;
      product.sums = run.first == 0 ? total : sums;
      if (args_.b_in_panels) look_ahead(product, run, row_tile);
      multiply_panels(product, rows, run.panels);
      const int64_t added = run.first > 0 ? rows * run.panels * kPanelColumns : 0;
      for (int64_t at = 0; at < added; at += kLanes) {
        store(total + at, load(sums + at) + load(total + at));
      }
      run.finish(row_tile);
    }
  }

 private:
  using Element = RowTileElement<T>;
  // With one row tile, the tile waits for memory alone, and asks for this much of each panel ahead.
  static constexpr int64_t kLeadBytes = 1536;

  // Weights that are streamed are packed on the way.
  PanelProduct<T> panels_of(const Run& run) const {
    if (args_.b_in_panels) {
      const T* start =
          static_cast<T*>(args_.b.data) + run.column_of(0) * depth_ + run.first * kPanelColumns;
      return {nullptr, start, run.panel_step * depth_ * kPanelColumns, run.depth};
    }
    T* packed = reinterpret_cast<T*>(thread_scratch());
    for (int64_t panel = 0; panel < run.panels; ++panel) {
      pack_panel(args_.b, run.column_of(panel), run.first,
                 std::min(run.depth, args_.a.cols - run.first),
                 packed + panel * run.depth * kPanelColumns);
    }
    return {nullptr, packed, run.depth * kPanelColumns, run.depth};
  }

  // Several row tiles each fetch a share of the next run, or of the next task's first.
  void look_ahead(PanelProduct<T>& product, const Run& run, int64_t row_tile) const {
    const int64_t tiles = run.grid.tiles.count();
    const int64_t next = run.is_last ? run.task_step * depth_ - run.first : run.depth;
    const int64_t steps = next + run.depth * row_tile / tiles;
    product.ahead_step = kLineBytes / tiles;
    product.ahead =
        product.panels + (tiles == 1 ? kLeadBytes / int64_t{sizeof(T)} : steps * kPanelColumns);
  }

  const GemmArgs& args_;
  const int64_t depth_ = padded_for_panels(args_.a.cols);
};

}  // namespace headrace::cpu::HEADRACE_ISA
