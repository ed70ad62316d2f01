#pragma once

#include "kernels/cpu/elementwise/rows.h"
#include "kernels/cpu/matmul/tile.h"
#include "kernels/cpu/scratch.h"

// The typed product with many small matrices. Its tile reads the rows where they lie and adds its
// sums where they belong, so nothing is gathered or scattered through memory.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kStackRows = kTileRows > 2 ? 6 : 2;
inline constexpr int kStackVectors = kTileRows == 8 ? 4 : 2;
inline constexpr int64_t kStackWidth = kStackVectors * kLanes;

struct StackTile {
  const float* left[kStackRows];
  int64_t left_step = 1;
  const float* panel = nullptr;  // [steps, kStackWidth]
  int64_t steps = 0;
  float* out[kStackRows];  // Two may be the same.
  int64_t rows = 0;
  int64_t cols = 0;
  bool adds = false;
};

template <int Vectors>
[[gnu::noinline]] void multiply_stack_tile(const StackTile& tile) {
  Vec sums[kStackRows * Vectors];
#pragma GCC unroll 32
  for (Vec& sum : sums) sum = Vec(0);
  const float* right = tile.panel;
  const int64_t end = tile.steps * tile.left_step;
  for (int64_t at = 0; at < end; at += tile.left_step, right += kStackWidth) {
    Vec columns[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) columns[v] = Vec::loadu(right + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kStackRows; ++r) {
      const Vec word(tile.left[r][at]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        sums[r * Vectors + v] = fmadd(word, columns[v], sums[r * Vectors + v]);
      }
    }
  }
  const int64_t last = tile.cols - (Vectors - 1) * kLanes;
  const int64_t rows = tile.rows;
  const bool adds = tile.adds;
#pragma GCC unroll 32
  for (int i = 0; i < kStackRows * Vectors; ++i) {
    if (i / Vectors >= rows) continue;
    float* out = tile.out[i / Vectors] + i % Vectors * kLanes;
    const int64_t count = i % Vectors == Vectors - 1 ? last : kLanes;
    store(out, adds ? sums[i] + load(out, count) : sums[i], count);
  }
}

inline void multiply_stack_tile(const StackTile& tile) {
  static constexpr std::array kByWidth = {multiply_stack_tile<1>, multiply_stack_tile<2>,
                                          multiply_stack_tile<std::min(3, kStackVectors)>,
                                          multiply_stack_tile<kStackVectors>};
  kByWidth[(tile.cols - 1) / kLanes](tile);
}

// A part of one matrix.
struct StackPanel {
  int64_t block, row, rows, col, cols;
};

template <class Body>
void for_each_panel(const MatrixStack& stack, int64_t most_rows, const Body& body) {
  for (int64_t block = 0; block < stack.blocks; ++block) {
    for (int64_t col = 0; col < stack.out; col += kStackWidth) {
      for (int64_t row = 0; row < stack.in; row += most_rows) {
        body(StackPanel{block, row, std::min(most_rows, stack.in - row), col,
                        std::min(kStackWidth, stack.out - col)});
      }
    }
  }
}

inline void multiply_items(const StackedArgs& args, int32_t type, std::span<const int32_t> items) {
  constexpr int64_t kPanelDepth = 256;
  const MatrixStack& stack = args.weights;
  for_each_panel(stack, kPanelDepth, [&](const StackPanel& panel) {
    float* packed = thread_scratch();
    const float* weights = stack.at(type, panel.block, panel.row, panel.col);
    stack.out_stride == 1
        ? pack_interleaved(weights, stack.in_stride, panel.cols, panel.rows, packed, kStackWidth)
        : pack_transposed(weights, stack.out_stride, panel.cols, panel.rows, packed, kStackWidth);
    StackTile tile{.panel = packed,
                   .steps = panel.rows,
                   .cols = panel.cols,
                   .adds = args.adds || panel.row > 0};
    const int64_t x_col = panel.block * stack.in + panel.row;
    const int64_t y_col = panel.block * stack.out + panel.col;
    const int64_t last = std::ssize(items) - 1;
    for (int64_t first = 0; first <= last; first += kStackRows) {
      tile.rows = std::min(kStackRows, last + 1 - first);
      for (int64_t r = 0; r < kStackRows; ++r) {
        const int32_t item = items[std::min(first + r, last)];
        tile.left[r] = args.x.of(item) + x_col;
        tile.out[r] = args.y.of(item) + y_col;
        prefetch_row(args.x.of(items[std::min(first + r + kStackRows, last)]) + x_col,
                     panel.rows * 4);
        prefetch_row(tile.out[r], panel.cols * 4);
      }
      multiply_stack_tile(tile);
    }
  });
}

// Where items may meet in a row, that row belongs to one task, which takes its items in order.
inline void stacked_product(const StackedArgs& args) {
  constexpr int32_t kOwnedTogether = 16;
  const bool scatters = args.y.rows != nullptr;
  const int32_t owners = scatters ? thread_count() : 1;
  parallel_for(scatters ? owners : args.run_count, [&](int64_t task) {
    for (const ItemRun& run :
         scatters ? std::span(args.runs, args.run_count) : std::span(args.runs + task, 1)) {
      int32_t items[kMaxRunItems];
      size_t count = 0;
      for (int32_t item = run.begin; item < run.end; ++item) {
        items[count] = item;
        count += !scatters || args.y.rows[item] / kOwnedTogether % owners == task ? 1 : 0;
      }
      if (count > 0) multiply_items(args, run.type, {items, count});
    }
  });
}

// A few items at a time, whose rows are copied side by side and stay in the first-level cache.
inline void stacked_gradient(const StackedArgs& args) {
  constexpr int64_t kItems = 48;
  constexpr int64_t kPanelRows = 96;
  const MatrixStack& stack = args.weights;
  parallel_for(args.run_count, [&](int64_t index) {
    const ItemRun& run = args.runs[index];
    for_each_panel(stack, kPanelRows, [&](const StackPanel& panel) {
      const int64_t pitch = round_up(panel.rows, kLanes);
      float* ys = thread_scratch();
      float* xs = ys + kItems * kStackWidth;
      const auto pack = [&](const IndexedRows& rows, int64_t item, int64_t col, int64_t cols,
                            float* to) {
        prefetch_row(rows.of(std::min<int64_t>(item + kItems, run.end - 1)) + col, cols * 4);
        const float* from = rows.of(item) + col;
        for_each_vector(cols, [=](int64_t at, int64_t n) { store(to + at, load(from + at, n)); });
      };
      for (int64_t first = run.begin; first < run.end; first += kItems) {
        StackTile tile{.left_step = pitch,
                       .panel = ys,
                       .steps = std::min(kItems, run.end - first),
                       .cols = panel.cols,
                       .adds = first > run.begin};
        for (int64_t i = 0; i < tile.steps; ++i) {
          pack(args.x, first + i, panel.block * stack.in + panel.row, panel.rows, xs + i * pitch);
          pack(args.y, first + i, panel.block * stack.out + panel.col, panel.cols,
               ys + i * kStackWidth);
        }
        for (int64_t row = 0; row < panel.rows; row += kStackRows) {
          tile.rows = std::min(kStackRows, panel.rows - row);
          for (int64_t r = 0; r < kStackRows; ++r) {
            const int64_t own = row + std::min(r, tile.rows - 1);
            tile.left[r] = xs + own;
            tile.out[r] = stack.at(index, panel.block, panel.row + own, panel.col);
          }
          multiply_stack_tile(tile);
        }
      }
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
