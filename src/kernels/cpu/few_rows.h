#pragma once

#include "kernels/cpu/gemm.h"

// A product with so few rows that the weights' trip from memory counts. A task takes some strips
// past all rows, and meanwhile fetches what comes next. It gives the bits that GemmPass does, so a
// token's result does not depend on what else is in its step.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kFewRows = 64;

template <class T>
class FewRows {
 public:
  static int64_t most_rows(int64_t depth) {
    return std::min<int64_t>(
        kFewRows, kSharedScratchBytes / (padded_for_strips(depth) * sizeof(PaneElement<T>)));
  }

  FewRows(const GemmArgs& args, int64_t first_row, int64_t rows)
      : args_(args), first_row_(first_row), panes_(rows) {}

  void run() const {
    parallel_for(panes_.count(), [&](int64_t pane) {
      for (int64_t row = 0; row < panes_.rows(pane); ++row) {
        put_in_pane(row_of<T>(args_.a, first_row_ + panes_.first_row(pane) + row), args_.a.cols,
                    row, panes_.rows(pane), left_of(pane));
      }
    });
    parallel_ranges(args_.b.cols, kTaskColumns,
                    [&](int64_t col, int64_t end) { multiply(col, end - col); });
  }

 private:
  static constexpr int64_t kTaskColumns = kMaxStrips * kStripColumns;
  // With one pane, the tile waits for memory alone, and asks for this much of each strip ahead.
  static constexpr int64_t kLeadBytes = 2048;

  PaneElement<T>* left_of(int64_t pane) const { return left_ + panes_.first_row(pane) * depth_; }

  // The strips of one pass. Weights that are streamed are packed on the way.
  StripProduct<T> strips_of(int64_t col, int64_t cols, int64_t first, int64_t depth) const {
    if (args_.b_in_strips) {
      const T* strips = static_cast<T*>(args_.b.data) + col * depth_ + first * kStripColumns;
      return {nullptr, strips, depth_ * kStripColumns, depth};
    }
    T* packed = reinterpret_cast<T*>(thread_scratch());
    for (int64_t c = 0; c < cols; c += kStripColumns) {
      pack_strip(args_.b, col + c, first, std::min(depth, args_.a.cols - first),
                 packed + c * depth);
    }
    return {nullptr, packed, depth * kStripColumns, depth};
  }

  // Several panes each fetch a share of the next pass, or of the next task's first.
  void look_ahead(StripProduct<T>& product, int64_t pane, int64_t first) const {
    if (!args_.b_in_strips) return;
    const bool last = first + product.depth == depth_;
    const int64_t next = last ? kMaxStrips * depth_ - first : product.depth;
    product.ahead_step = kLineBytes / panes_.count();
    product.ahead =
        product.strips + (panes_.count() == 1
                              ? kLeadBytes / int64_t{sizeof(T)}
                              : (next + product.depth * pane / panes_.count()) * kStripColumns);
  }

  void multiply(int64_t col, int64_t cols) const {
    alignas(64) float totals[kFewRows * kTaskColumns];
    alignas(64) float sums[kPaneRows * kTaskColumns];
    const int64_t strips = ceil_div(cols, kStripColumns);
    const int64_t step = pass_depth(args_.a.cols);
    const Epilogue epilogue{args_.out, args_.addend, args_.bias};
    for (int64_t first = 0; first < depth_; first += step) {
      StripProduct<T> product = strips_of(col, cols, first, std::min(step, depth_ - first));
      for (int64_t pane = 0; pane < panes_.count(); ++pane) {
        const int64_t rows = panes_.rows(pane);
        float* total = totals + panes_.first_row(pane) * kTaskColumns;
        product.left = left_of(pane) + first * rows;
        product.sums = first == 0 ? total : sums;
        look_ahead(product, pane, first);
        multiply_strips(product, rows, strips);
        for (int64_t at = 0; first > 0 && at < rows * strips * kStripColumns; at += kLanes) {
          store(total + at, load(sums + at) + load(total + at));
        }
        for (int64_t c = 0; c < cols; c += kStripColumns) {
          const Corner corner{first_row_ + panes_.first_row(pane), rows, col + c,
                              std::min(kStripColumns, cols - c)};
          if (first == 0) epilogue.add<kStripColumns>(total + c * rows, corner);
          if (first + step >= depth_) epilogue.write<kStripColumns>(total + c * rows, corner);
        }
      }
    }
  }

  const GemmArgs& args_;
  const int64_t first_row_;
  const Panes panes_;
  const int64_t depth_ = padded_for_strips(args_.a.cols);
  PaneElement<T>* const left_ = reinterpret_cast<PaneElement<T>*>(shared_scratch());
};

inline void multiply_matrices(const GemmArgs& args) {
  const int64_t rows = args.a.rows;
  if (rows > kFewRows || args.a.col_stride != 1 ||
      !(args.b_in_strips || has_columns_of_words(args.b))) {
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
