#pragma once

#include "kernels/cpu/matmul/gemm.h"

// A product with so few rows that the weights' trip from memory counts. A task takes some strips
// past all rows, and meanwhile fetches what comes next. It gives the bits that GemmPass does, so a
// token's result does not depend on what else is in its step.
namespace headrace::cpu::HEADRACE_ISA {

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
    parallel_for(tasks_, [&](int64_t task) { multiply(task); });
  }

 private:
  static constexpr int64_t kTaskColumns = kMaxStrips * kStripColumns;
  // With one pane, the tile waits for memory alone, and asks for this much of each strip ahead.
  static constexpr int64_t kLeadBytes = 1536;

  // Wide tasks are a little quicker, but narrow ones may end more evenly.
  int64_t choose_width() const {
    const int64_t threads = thread_count();
    const auto cost = [&](int64_t width) {
      return ceil_div(ceil_div(strips_, width), threads) * (width * 16 + panes_.count());
    };
    return std::ranges::min({3, 2, 1}, {}, cost);
  }

  PaneElement<T>* left_of(int64_t pane) const { return left_ + panes_.first_row(pane) * depth_; }

  int64_t column_of(int64_t task, int64_t strip) const {
    return (task * task_step_ + strip * strip_step_) * kStripColumns;
  }

  // The strips of one pass. Weights that are streamed are packed on the way.
  StripProduct<T> strips_of(int64_t task, int64_t strips, int64_t first, int64_t depth) const {
    if (args_.b_in_strips) {
      const T* start =
          static_cast<T*>(args_.b.data) + column_of(task, 0) * depth_ + first * kStripColumns;
      return {nullptr, start, strip_step_ * depth_ * kStripColumns, depth};
    }
    T* packed = reinterpret_cast<T*>(thread_scratch());
    for (int64_t strip = 0; strip < strips; ++strip) {
      pack_strip(args_.b, column_of(task, strip), first, std::min(depth, args_.a.cols - first),
                 packed + strip * depth * kStripColumns);
    }
    return {nullptr, packed, depth * kStripColumns, depth};
  }

  // Several panes each fetch a share of the next pass, or of the next task's first.
  void look_ahead(StripProduct<T>& product, int64_t pane, int64_t first) const {
    if (!args_.b_in_strips) return;
    const int64_t next = first + product.depth < depth_ ? product.depth : width_ * depth_ - first;
    const int64_t steps = next + product.depth * pane / panes_.count();
    product.ahead_step = kLineBytes / panes_.count();
    product.ahead = product.strips +
                    (panes_.count() == 1 ? kLeadBytes / int64_t{sizeof(T)} : steps * kStripColumns);
  }

  void multiply(int64_t task) const {
    alignas(64) float totals[kFewRows * kTaskColumns];
    alignas(64) float sums[kPaneRows * kTaskColumns];
    const int64_t strips = std::min(width_, ceil_div(strips_ - task * task_step_, strip_step_));
    const int64_t step = pass_depth(args_.a.cols);
    const Epilogue epilogue{args_.out, args_.addend, args_.bias};
    for (int64_t first = 0; first < depth_; first += step) {
      StripProduct<T> product = strips_of(task, strips, first, std::min(step, depth_ - first));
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
        for (int64_t strip = 0; strip < strips; ++strip, total += rows * kStripColumns) {
          const int64_t col = column_of(task, strip);
          const Corner corner{first_row_ + panes_.first_row(pane), rows, col,
                              std::min(kStripColumns, args_.b.cols - col)};
          if (first == 0) epilogue.add<kStripColumns>(total, corner);
          if (first + step >= depth_) epilogue.write<kStripColumns>(total, corner);
        }
      }
    }
  }

  const GemmArgs& args_;
  const int64_t first_row_;
  const Panes panes_;
  const int64_t depth_ = padded_for_strips(args_.a.cols);
  const int64_t strips_ = ceil_div(args_.b.cols, kStripColumns);
  const int64_t width_ = choose_width();
  const int64_t tasks_ = ceil_div(strips_, width_);
  // For one pane, a task's strips are far apart and each runs on into one of the next task's, so a
  // thread reads a few long streams. For more, they are neighbours, which share lines of the
  // result.
  const int64_t task_step_ = panes_.count() == 1 ? 1 : width_;
  const int64_t strip_step_ = panes_.count() == 1 ? tasks_ : 1;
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
