#pragma once

#include "kernels/cpu/matmul/gemm.h"

// A product with so few rows that the weights' trip from memory counts. A task takes some panels
// past all rows, and meanwhile fetches what comes next. It gives the bits that GemmPass does, so a
// token's result does not depend on what else is in its step.
namespace headrace::cpu::HEADRACE_ISA {

template <class T>
class FewRows {
 public:
  static int64_t most_rows(int64_t depth) {
    return std::min<int64_t>(
        kFewRows, kSharedScratchBytes / (padded_for_panels(depth) * sizeof(RowTileElement<T>)));
  }

  FewRows(const GemmArgs& args, int64_t first_row, int64_t rows)
      : args_(args), first_row_(first_row), row_tiles_(rows) {}

  void run() const {
    parallel_for(row_tiles_.count(), [&](int64_t row_tile) {
      for (int64_t row = 0; row < row_tiles_.rows(row_tile); ++row) {
        put_in_row_tile(row_of<T>(args_.a, first_row_ + row_tiles_.first_row(row_tile) + row),
                        args_.a.cols, row, row_tiles_.rows(row_tile), left_of(row_tile));
      }
    });
    parallel_for(tasks_, [&](int64_t task) { multiply(task); });
  }

 private:
  static constexpr int64_t kTaskColumns = kMaxPanels * kPanelColumns;
  // With one row tile, the tile waits for memory alone, and asks for this much of each panel ahead.
  static constexpr int64_t kLeadBytes = 1536;

  // Wide tasks are a little quicker, but narrow ones may end more evenly.
  int64_t choose_width() const {
    const int64_t threads = thread_count();
    const auto cost = [&](int64_t width) {
      return ceil_div(ceil_div(panels_, width), threads) * (width * 16 + row_tiles_.count());
    };
    return std::ranges::min({3, 2, 1}, {}, cost);
  }

  RowTileElement<T>* left_of(int64_t row_tile) const {
    return left_ + row_tiles_.first_row(row_tile) * depth_;
  }

  int64_t column_of(int64_t task, int64_t panel) const {
    return (task * task_step_ + panel * panel_step_) * kPanelColumns;
  }

  // The panels of one pass. Weights that are streamed are packed on the way.
  PanelProduct<T> panels_of(int64_t task, int64_t panels, int64_t first, int64_t depth) const {
    if (args_.b_in_panels) {
      const T* start =
          static_cast<T*>(args_.b.data) + column_of(task, 0) * depth_ + first * kPanelColumns;
      return {nullptr, start, panel_step_ * depth_ * kPanelColumns, depth};
    }
    T* packed = reinterpret_cast<T*>(thread_scratch());
    for (int64_t panel = 0; panel < panels; ++panel) {
      pack_panel(args_.b, column_of(task, panel), first, std::min(depth, args_.a.cols - first),
                 packed + panel * depth * kPanelColumns);
    }
    return {nullptr, packed, depth * kPanelColumns, depth};
  }

  // Several row tiles each fetch a share of the next pass, or of the next task's first.
  void look_ahead(PanelProduct<T>& product, int64_t row_tile, int64_t first) const {
    if (!args_.b_in_panels) return;
    const int64_t next = first + product.depth < depth_ ? product.depth : width_ * depth_ - first;
    const int64_t steps = next + product.depth * row_tile / row_tiles_.count();
    product.ahead_step = kLineBytes / row_tiles_.count();
    product.ahead = product.panels + (row_tiles_.count() == 1 ? kLeadBytes / int64_t{sizeof(T)}
                                                              : steps * kPanelColumns);
  }

  void multiply(int64_t task) const {
    alignas(64) float totals[kFewRows * kTaskColumns];
    alignas(64) float sums[kRowTileHeight * kTaskColumns];
    const int64_t panels = std::min(width_, ceil_div(panels_ - task * task_step_, panel_step_));
    const int64_t step = pass_depth(args_.a.cols);
    const Epilogue epilogue{args_.out, args_.addend, args_.bias};
    for (int64_t first = 0; first < depth_; first += step) {
      PanelProduct<T> product = panels_of(task, panels, first, std::min(step, depth_ - first));
      for (int64_t row_tile = 0; row_tile < row_tiles_.count(); ++row_tile) {
        const int64_t rows = row_tiles_.rows(row_tile);
        float* total = totals + row_tiles_.first_row(row_tile) * kTaskColumns;
        product.left = left_of(row_tile) + first * rows;
        product.sums = first == 0 ? total : sums;
        look_ahead(product, row_tile, first);
        multiply_panels(product, rows, panels);
        for (int64_t at = 0; first > 0 && at < rows * panels * kPanelColumns; at += kLanes) {
          store(total + at, load(sums + at) + load(total + at));
        }
        for (int64_t panel = 0; panel < panels; ++panel, total += rows * kPanelColumns) {
          const int64_t col = column_of(task, panel);
          const Corner corner{first_row_ + row_tiles_.first_row(row_tile), rows, col,
                              std::min(kPanelColumns, args_.b.cols - col)};
          if (first == 0) epilogue.add<kPanelColumns>(total, corner);
          if (first + step >= depth_) epilogue.write<kPanelColumns>(total, corner);
        }
      }
    }
  }

  const GemmArgs& args_;
  const int64_t first_row_;
  const RowTiles row_tiles_;
  const int64_t depth_ = padded_for_panels(args_.a.cols);
  const int64_t panels_ = ceil_div(args_.b.cols, kPanelColumns);
  const int64_t width_ = choose_width();
  const int64_t tasks_ = ceil_div(panels_, width_);
  // For one row tile, a task's panels are far apart and each runs on into one of the next task's,
  // so a thread reads a few long streams. For more, they are neighbours, which share lines of the
  // result.
  const int64_t task_step_ = row_tiles_.count() == 1 ? 1 : width_;
  const int64_t panel_step_ = row_tiles_.count() == 1 ? tasks_ : 1;
  RowTileElement<T>* const left_ = reinterpret_cast<RowTileElement<T>*>(shared_scratch());
};

inline void multiply_matrices(const GemmArgs& args) {
  const int64_t rows = args.a.rows;
  if (rows > kFewRows || args.a.col_stride != 1 ||
      !(args.b_in_panels || has_columns_of_words(args.b))) {
    gemm(args);
    return;
  }
  with_type(args.a.dtype, [&]<class T>(T) {
    const int64_t groups = ceil_div(rows, FewRows<T>::most_rows(args.a.cols));
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t first = rows * group / groups;
      FewRows<T>(args, first, rows * (group + 1) / groups - first).run();
    }
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
