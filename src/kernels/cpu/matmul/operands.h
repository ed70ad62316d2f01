#pragma once

#include "kernels/cpu/matmul/panel_tile.h"

// The two operands of a product, over a part of its depth, as the register tile takes them.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

template <class Dot, int Vectors, bool ByRows>
[[gnu::noinline]] void multiply_sliver(const float* rows, const float* sliver, int64_t steps,
                                       float* tile) {
  multiply_tile<Dot, Vectors>(
      ByRows ? Left{rows, padded_row_words(steps), 1} : Left{rows, 1, kTileRows}, sliver,
      kTileColumns, steps,
      [tile](int r, int v, Vec sum) { sum.store(tile + r * kTileColumns + v * kLanes); });
}

// The part [first, first + depth) of the summed dimension, which may be empty.
template <class T>
class Operands {
 public:
  Operands(const Matrix& a, const Matrix& b, bool b_in_panels, int64_t first, int64_t depth)
      : a_(a), b_(b), b_in_panels_(b_in_panels), first_(first), depth_(depth) {}

  // The words that a packed column of b takes, and a packed row of a.
  int64_t steps() const { return steps_; }
  int64_t row_words() const { return by_rows_ ? padded_row_words(steps_) : steps_; }

  // A task takes whole rows of b's memory, so that it reads long runs.
  void pack_block(int64_t col, int64_t cols, float* slivers) const {
    constexpr int64_t kDepthPerTask = 32;
    const T* from = row_of<T>(b_, first_) + col * b_.col_stride;
    if (b_in_panels_) {
      parallel_ranges(cols, kTileColumns, [&](int64_t begin, int64_t end) {
        widen_panels(col + begin, end - begin, slivers + begin * steps_);
      });
    } else if (b_.col_stride == 1) {
      parallel_ranges(depth_, kDepthPerTask, [&](int64_t begin, int64_t end) {
        pack_interleaved(from + begin * b_.row_stride, b_.row_stride, cols, end - begin,
                         slivers + begin / Dot::kPerWord * kTileColumns, kTileColumns, steps_);
      });
    } else {
      parallel_ranges(cols, kTileColumns, [&](int64_t begin, int64_t end) {
        pack_transposed(from + begin * b_.col_stride, b_.col_stride, end - begin, depth_,
                        slivers + begin * steps_, kTileColumns);
      });
    }
  }

  void pack_band(int64_t row, int64_t rows, float* band) const {
    const T* from = row_of<T>(a_, row) + first_ * a_.col_stride;
    if (by_rows_) {
      pack_rows(from, a_.row_stride, rows, depth_, band, row_words());
    } else if (a_.col_stride == 1) {
      pack_tiles_from_rows(from, a_.row_stride, rows, depth_, band);
    } else {
      pack_tiles_from_columns(from, a_.col_stride, rows, depth_, band);
    }
  }

  // The tile at this row of the band and this column of the slivers, of which `cols` are wanted.
  void multiply(const float* band, int64_t row, const float* slivers, int64_t col, int64_t cols,
                float* tile) const {
    static constexpr std::array kByWidth = {
        multiply_sliver<Dot, 1, false>, multiply_sliver<Dot, 2, false>,
        multiply_sliver<Dot, 3, false>, multiply_sliver<Dot, 1, true>,
        multiply_sliver<Dot, 2, true>,  multiply_sliver<Dot, 3, true>};
    kByWidth[(cols - 1) / kLanes + (by_rows_ ? kTileVectors : 0)](
        band + row * row_words(), slivers + col * steps_, steps_, tile);
  }

 private:
  using Dot = DotFor<T>;

  void widen_panels(int64_t col, int64_t cols, float* sliver) const {
    constexpr int64_t kStepsPerLine = kValuesPerWord<T> / Dot::kPerWord;
    const float* lines[kTileVectors];
    for (int64_t v = 0; v < kTileVectors; ++v) {
      lines[v] = reinterpret_cast<const float*>(
          static_cast<const T*>(b_.data) +
          index_in_panels(col + (v * kLanes < cols ? v * kLanes : 0), first_,
                          padded_for_panels(b_.rows), b_.dtype));
    }
    for (int64_t step = 0; step < steps_; ++step, sliver += kTileColumns) {
      for (int64_t v = 0; v < kTileVectors; ++v) {
        __builtin_prefetch(lines[v] + (step / kStepsPerLine + 24) * kPanelColumns, 0, 2);
        __builtin_prefetch(sliver + 16 * kTileColumns + v * kLanes, 1);
        const Vec words = Vec::loadu(lines[v] + step / kStepsPerLine * kPanelColumns);
        (kStepsPerLine == 1 ? words : half_of(words, step % 2)).store(sliver + v * kLanes);
      }
    }
  }

  const Matrix a_;
  const Matrix b_;
  const bool b_in_panels_;
  const int64_t first_;
  const int64_t depth_;
  const int64_t steps_ = ceil_div(depth_, Dot::kPerWord);
  // Turning a's rows into tiles pays only where they meet several slivers.
  const bool by_rows_ = a_.col_stride == 1 && b_.cols <= 2 * kTileColumns && depth_ > 0;
};

}  // namespace headrace::cpu::HEADRACE_ISA
