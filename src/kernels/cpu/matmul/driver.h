#pragma once

#include "kernels/cpu/matmul/gemm.h"

// The driver of every product whose weights lie in panels, whatever their format. It cuts the rows
// into row tiles and bands of those. A task takes one band past a few panels, a run of their depth
// at a time, and ends with the epilogue. A Multiplier does the arithmetic of one run.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kBandRows = 96;
inline constexpr int64_t kMaxTaskPanels = 8;

// The rows whose prepared form the shared scratch memory holds at once.
struct Grid {
  Matrix a;
  RowTiles row_tiles;
  int64_t panels;
  int64_t bands;

  template <class T>
  const T* input(int64_t row_tile, int64_t row) const {
    return row_of<T>(a, row_tiles.first_row(row_tile) + row);
  }
};

// A multiplier's choices for a grid.
struct Tasking {
  int64_t width;  // The panels of a task.
  // If so, a task's panels are far apart and each runs on into one of the next task's, so a thread
  // reads a few long streams. Else they are neighbours, which share lines of the result.
  bool is_spread;
  int64_t depth;  // In any unit.
  int64_t run_depth;
  bool prepares = true;
  // As in GemmPass, the first run overwrites the totals, and the bias and the addend follow it.
  // Else the totals start as zeros, and those two come last.
  bool has_passes = false;
};

// The row tiles from `begin` up to `end`, by some panels, over [first, first + depth).
struct Run {
  const Grid& grid;
  const Epilogue& epilogue;
  float* totals;
  int64_t begin, end;
  int64_t first_panel, panel_step, panels;
  int64_t task_step;  // The panels from here to the next task's first.
  int64_t first = 0, depth = 0;
  bool adds_terms = false, is_last = false;

  int64_t column_of(int64_t panel) const {
    return (first_panel + panel * panel_step) * kPanelColumns;
  }
  int64_t rows_of(int64_t row_tile) const { return grid.row_tiles.rows(row_tile); }
  // Where a row tile starts among the rows of its band.
  int64_t place_of(int64_t row_tile) const {
    return grid.row_tiles.first_row(row_tile) - grid.row_tiles.first_row(begin);
  }
  // [panel][row][16]
  float* totals_of(int64_t row_tile) const {
    return totals + place_of(row_tile) * panels * kPanelColumns;
  }

  // For when a row tile's totals include this run.
  void finish(int64_t row_tile) const {
    if (adds_terms || is_last) apply_epilogue(row_tile);
  }

 private:
  [[gnu::noinline]] void apply_epilogue(int64_t row_tile) const {
    const Epilogue own = epilogue;
    Corner corner{grid.row_tiles.first_row(row_tile), rows_of(row_tile)};
    float* total = totals_of(row_tile);
    for (int64_t panel = 0; panel < panels; ++panel, total += corner.rows * kPanelColumns) {
      corner.col = column_of(panel);
      corner.cols = std::min(kPanelColumns, own.out.cols - corner.col);
      if (adds_terms) own.add<kPanelColumns>(total, corner);
      if (is_last) own.write<kPanelColumns>(total, corner);
    }
  }
};

// Many threads call one at once.
class Multiplier {
 public:
  virtual ~Multiplier() = default;

  virtual int64_t tile_rows() const = 0;
  virtual int64_t most_rows() const = 0;  // Of a grid.
  virtual Tasking choose(const Grid& grid) const = 0;
  // Puts a row tile of the left operand into the caller's shared scratch memory, before any task.
  virtual void prepare(const Grid& /*grid*/, int64_t /*row_tile*/) const {}
  // Adds the run to the totals of each of its row tiles, and calls `finish` for each.
  virtual void multiply(const Run& run) const = 0;
};

inline void run_task(const Multiplier& multiplier, const Tasking& tasking, Run& run) {
  const auto& [out, addend, bias] = run.epilogue;
  for (const Matrix* row : {&out, &addend, &bias}) {
    if (run.grid.a.rows > 1 || row->data == nullptr) continue;
    // Another core has had these lines last.
    for (int64_t panel = 0; panel < run.panels; ++panel) {
      __builtin_prefetch(static_cast<char*>(row->data) + run.column_of(panel) * size_of(row->dtype),
                         1);
    }
  }
  if (!tasking.has_passes) std::fill(run.totals, run.totals_of(run.end), 0.0F);
  for (; !run.is_last; run.first += run.depth) {
    run.depth = std::min(tasking.run_depth, tasking.depth - run.first);
    run.is_last = run.first + run.depth == tasking.depth;
    run.adds_terms = tasking.has_passes ? run.first == 0 : run.is_last;
    multiplier.multiply(run);
  }
}

inline Matrix some_rows(Matrix matrix, int64_t first, int64_t count) {
  if (matrix.data == nullptr) return matrix;
  matrix.data = static_cast<char*>(matrix.data) + first * matrix.row_stride * size_of(matrix.dtype);
  matrix.rows = count;
  return matrix;
}

inline void drive(const Multiplier& multiplier, const Matrix& a, const Epilogue& whole) {
  const RowTiles shares(a.rows, multiplier.most_rows());
  for (int64_t share = 0; share < shares.count(); ++share) {
    const auto own = [&](const Matrix& all) {
      return some_rows(all, shares.first_row(share), shares.rows(share));
    };
    const Epilogue epilogue{own(whole.out), own(whole.addend), whole.bias};
    const RowTiles tiles(shares.rows(share), multiplier.tile_rows());
    const Grid grid{own(a), tiles, ceil_div(whole.out.cols, kPanelColumns),
                    ceil_div(tiles.count(), kBandRows / multiplier.tile_rows())};
    const Tasking tasking = multiplier.choose(grid);
    if (tasking.prepares) {
      parallel_for(tiles.count(), [&](int64_t row_tile) { multiplier.prepare(grid, row_tile); });
    }
    const int64_t tasks = ceil_div(grid.panels, tasking.width);
    const int64_t task_step = tasking.is_spread ? 1 : tasking.width;
    const int64_t panel_step = tasking.is_spread ? tasks : 1;
    parallel_for(grid.bands * tasks, [&](int64_t task) {
      alignas(64) float totals[kBandRows * kMaxTaskPanels * kPanelColumns];
      const int64_t band = task / tasks;
      const int64_t first_panel = task % tasks * task_step;
      Run run{.grid = grid,
              .epilogue = epilogue,
              .totals = totals,
              .begin = tiles.count() * band / grid.bands,
              .end = tiles.count() * (band + 1) / grid.bands,
              .first_panel = first_panel,
              .panel_step = panel_step,
              .panels = std::min(tasking.width, ceil_div(grid.panels - first_panel, panel_step)),
              .task_step = task_step};
      run_task(multiplier, tasking, run);
    });
  }
}

}  // namespace headrace::cpu::HEADRACE_ISA
