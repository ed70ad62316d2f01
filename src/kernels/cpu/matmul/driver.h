#pragma once

#include <vector>

#include "kernels/cpu/matmul/gemm.h"

// The driver of every product whose weights lie in panels, whatever their format. It cuts the rows
// into row tiles and bands of those. A task takes one band past a few panels, a run of their depth
// at a time, and ends with the epilogue. A Multiplier does the arithmetic of one run.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kBandRows = 96;
inline constexpr int64_t kMaxTaskPanels = 8;

// As many rows of a product as the shared scratch memory holds, once they are prepared.
struct Grid {
  Matrix a;
  Epilogue epilogue;
  int64_t first_row;
  int64_t rows;
  RowTiles tiles;
  int64_t panels;
  int64_t bands;
  int64_t prepared_row_bytes;
  char* scratch = nullptr;

  template <class T>
  const T* input(int64_t row_tile, int64_t row) const {
    return row_of<T>(a, first_row + tiles.first_row(row_tile) + row);
  }
  template <class T>
  T* prepared(int64_t row_tile) const {
    return reinterpret_cast<T*>(scratch + tiles.first_row(row_tile) * prepared_row_bytes);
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
  // As in GemmPass, the first run overwrites the totals, and the bias and the addend follow it.
  // Else the totals start as zeros, and those two come last.
  bool has_passes = false;
};

// The row tiles from `begin` up to `end`, by some panels, over [first, first + depth).
struct Run {
  const Grid& grid;
  float* totals;
  int64_t begin, end;
  int64_t first_panel, panel_step, panels;
  int64_t task_step;  // The panels from here to the next task's first.
  int64_t first = 0, depth = 0;
  bool adds_terms = false, is_last = false;

  int64_t column_of(int64_t panel) const {
    return (first_panel + panel * panel_step) * kPanelColumns;
  }
  int64_t rows_of(int64_t row_tile) const { return grid.tiles.rows(row_tile); }
  // Where a row tile starts among the rows of its band.
  int64_t place_of(int64_t row_tile) const {
    return grid.tiles.first_row(row_tile) - grid.tiles.first_row(begin);
  }
  // [panel][row][16]
  float* totals_of(int64_t row_tile) const {
    return totals + place_of(row_tile) * panels * kPanelColumns;
  }

  // Asks for the lines that a row tile's epilogue touches. Another core may have had them last.
  void prefetch(int64_t row_tile) const {
    const int64_t first_row = grid.first_row + grid.tiles.first_row(row_tile);
    const int64_t end_row = first_row + rows_of(row_tile);
    for (const Matrix* own : {&grid.epilogue.out, &grid.epilogue.addend}) {
      for (int64_t row = first_row; own->data != nullptr && row < end_row; ++row) {
        for (int64_t panel = 0; panel < panels; ++panel) {
          const int64_t at = row * own->row_stride + column_of(panel);
          __builtin_prefetch(static_cast<char*>(own->data) + at * size_of(own->dtype), 1);
        }
      }
    }
  }

  // For when a row tile's totals include this run.
  void finish(int64_t row_tile) const {
    if (adds_terms || is_last) apply_epilogue(row_tile);
  }

 private:
  [[gnu::flatten, gnu::noinline]] void apply_epilogue(int64_t row_tile) const {
    const Epilogue own = grid.epilogue;
    Corner corner{grid.first_row + grid.tiles.first_row(row_tile), rows_of(row_tile)};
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
  // The second is 0 if the left operand is read where it lies.
  Multiplier(int64_t rows, int64_t bytes) : tile_rows(rows), prepared_row_bytes(bytes) {}
  virtual ~Multiplier() = default;

  virtual Tasking choose(const Grid& grid) const = 0;
  // Two with the same number, unless that is 0, prepare a row alike.
  virtual int preparation() const { return 0; }
  // Puts one of a row tile's `rows` in its place, before any task.
  virtual void prepare(const Grid& /*grid*/, int64_t /*row_tile*/, int64_t /*row*/,
                       int64_t /*rows*/) const {}
  // Adds the run to the totals of each of its row tiles, and calls `finish` for each.
  virtual void multiply(const Run& run) const = 0;

  const int64_t tile_rows;
  const int64_t prepared_row_bytes;
};

inline void run_task(const Multiplier& multiplier, const Grid& grid, const Tasking& tasking,
                     int64_t band, int64_t task) {
  alignas(64) float totals[kBandRows * kMaxTaskPanels * kPanelColumns];
  Run run{grid, totals, grid.tiles.count() * band / grid.bands,
          grid.tiles.count() * (band + 1) / grid.bands};
  run.task_step = tasking.is_spread ? 1 : tasking.width;
  run.panel_step = tasking.is_spread ? ceil_div(grid.panels, tasking.width) : 1;
  run.first_panel = task * run.task_step;
  run.panels = std::min(tasking.width, ceil_div(grid.panels - run.first_panel, run.panel_step));
  if (grid.rows == 1) run.prefetch(0);
  if (!tasking.has_passes) std::fill(totals, run.totals_of(run.end), 0.0F);
  for (; !run.is_last; run.first += run.depth) {
    run.depth = std::min(tasking.run_depth, tasking.depth - run.first);
    run.is_last = run.first + run.depth == tasking.depth;
    run.adds_terms = tasking.has_passes ? run.first == 0 : run.is_last;
    multiplier.multiply(run);
  }
}

// Products that do not depend on each other. The threads meet once for all that the scratch memory
// holds, and neighbours with the same input prepare it once.
class ProductJob {
 public:
  explicit ProductJob(size_t products) { parts_.reserve(products); }

  // The multiplier must last until run() has returned.
  void add(const Multiplier& multiplier, const Matrix& a, const Epilogue& epilogue) {
    const int64_t row_bytes = multiplier.prepared_row_bytes;
    const int64_t panels = ceil_div(epilogue.out.cols, kPanelColumns);
    const RowTiles shares(a.rows, row_bytes > 0 ? kSharedScratchBytes / row_bytes : INT32_MAX);
    for (int64_t share = 0; share < shares.count(); ++share) {
      const int64_t rows = shares.rows(share);
      const RowTiles tiles(rows, multiplier.tile_rows);
      const int64_t bands = ceil_div(tiles.count(), kBandRows / multiplier.tile_rows);
      add_part(multiplier,
               {a, epilogue, shares.first_row(share), rows, tiles, panels, bands, row_bytes});
    }
  }

  void run() {
    const auto prepare = [this](int64_t index) {
      const Part& part = *std::ranges::upper_bound(parts_, index, {}, &Part::end_tile);
      const int64_t row_tile = index - (part.end_tile - part.grid.tiles.count());
      for (int64_t row = 0, count = part.grid.tiles.rows(row_tile); row < count; ++row) {
        part.multiplier->prepare(part.grid, row_tile, row, count);
      }
    };
    if (tiles_ > 0) parallel_for(tiles_, prepare);
    parallel_for(tasks_, [this](int64_t index) {
      const Part& part = *std::ranges::upper_bound(parts_, index, {}, &Part::end_task);
      const int64_t task = index - (part.end_task - part.grid.bands * part.band_tasks);
      run_task(*part.multiplier, part.grid, part.tasking, task / part.band_tasks,
               task % part.band_tasks);
    });
    parts_.clear();
    tiles_ = tasks_ = used_bytes_ = 0;
  }

 private:
  struct Part {
    const Multiplier* multiplier;
    Grid grid;
    Tasking tasking;
    int64_t band_tasks;
    int64_t end_tile;  // Of those that the job prepares.
    int64_t end_task;
  };

  static bool is_prepared_by(const Part& other, const Multiplier& multiplier, const Grid& grid) {
    const auto input_of = [](const Grid& own) {
      return std::tuple(own.a.data, own.a.cols, own.a.row_stride, own.first_row, own.rows);
    };
    return multiplier.preparation() != 0 &&
           multiplier.preparation() == other.multiplier->preparation() &&
           input_of(grid) == input_of(other.grid);
  }

  void add_part(const Multiplier& multiplier, Grid grid) {
    if (!parts_.empty() && is_prepared_by(parts_.back(), multiplier, grid)) {
      grid.scratch = parts_.back().grid.scratch;
    } else if (const int64_t bytes = round_up(grid.rows * grid.prepared_row_bytes, kLineBytes)) {
      if (used_bytes_ + bytes > kSharedScratchBytes) run();
      grid.scratch = reinterpret_cast<char*>(shared_scratch()) + used_bytes_;
      used_bytes_ += bytes;
      tiles_ += grid.tiles.count();
    }
    const Tasking tasking = multiplier.choose(grid);
    const int64_t band_tasks = ceil_div(grid.panels, tasking.width);
    tasks_ += grid.bands * band_tasks;
    parts_.push_back({&multiplier, grid, tasking, band_tasks, tiles_, tasks_});
  }

  std::vector<Part> parts_;
  int64_t tiles_ = 0;
  int64_t tasks_ = 0;
  int64_t used_bytes_ = 0;
};

}  // namespace headrace::cpu::HEADRACE_ISA
