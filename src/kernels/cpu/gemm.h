#pragma once

#include "base/system.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/tile.h"

// out = a b + addend + bias, for operands in either orientation.
//
// A thread packs a block of b's columns that fills about half of its L2, and keeps it while strips
// of a's rows stream past. Where a's rows already are words, they are not copied at all. The depth
// is taken in one pass when it can be, so each output is finished, and rounded, in registers.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kPanelWidth = kTileVectors * kLanes;
inline constexpr int64_t kStripRows = 32;
// The depth of a pass when there must be several.
inline constexpr int64_t kPassDepth = 512;
inline constexpr int64_t kStripWords = kStripRows * (kMaxSinglePassDepth + 64);
inline constexpr int64_t kLineBytes = 64;

// Asks for a strided range of memory a few cache lines at a time, between other work.
class Prefetcher {
 public:
  Prefetcher(const void* start, int64_t rows, int64_t row_bytes, int64_t stride_bytes,
             int64_t calls)
      : row_(static_cast<const char*>(start)),
        rows_(rows),
        row_bytes_(row_bytes),
        stride_bytes_(stride_bytes),
        lines_per_call_(ceil_div(rows * ceil_div(row_bytes, kLineBytes), calls)) {}

  void advance() {
    for (int64_t i = 0; i < lines_per_call_ && rows_ > 0; ++i) {
      __builtin_prefetch(row_ + at_, 0, 2);
      at_ += kLineBytes;
      if (at_ < row_bytes_) continue;
      at_ = 0;
      row_ += stride_bytes_;
      --rows_;
    }
  }

 private:
  const char* row_;
  int64_t at_ = 0;
  int64_t rows_;
  int64_t row_bytes_;
  int64_t stride_bytes_;
  int64_t lines_per_call_;
};

// What happens to a tile's sums in one pass.
struct Epilogue {
  Matrix out;
  Matrix addend;
  Matrix bias;

  void prefetch(int64_t row, int64_t rows, int64_t col) const {
    for (const Matrix* matrix : {&out, &addend}) {
      if (matrix->data == nullptr || (matrix == &addend && addend.data == out.data)) continue;
      const int64_t size = size_of(matrix->dtype);
      for (int64_t r = row; r < row + rows; ++r) {
        const char* start = static_cast<char*>(matrix->data) + (r * matrix->row_stride + col) * size;
        for (int64_t at = 0; at < kPanelWidth * size; at += kLineBytes) __builtin_prefetch(start + at, 1, 2);
      }
    }
  }

  void apply(float* tile, int64_t row, int64_t rows, int64_t col, int64_t cols) const {
    const auto for_each = [&](const Matrix& matrix, int64_t stride, const auto& body) {
      if (matrix.data == nullptr) return;
      with_type(matrix.dtype, [&]<class T>(T) {
        T* start = static_cast<T*>(matrix.data) + row * stride + col;
        for (int64_t r = 0; r < rows; ++r) {
          for_each_vector(cols, [&](int64_t at, int64_t count) {
            body(tile + r * kPanelWidth + at, start + r * stride + at, count);
          });
        }
      });
    };
    const auto add = [](float* sum, const auto* from, int64_t count) {
      store(sum, load(sum) + load(from, count));
    };
    for_each(bias, 0, add);
    for_each(addend, addend.row_stride, add);
    for_each(out, out.row_stride,
             [](const float* sum, auto* to, int64_t count) { store(to, load(sum), count); });
  }
};

template <class Dot, int Vectors>
[[gnu::noinline]] void multiply_panel(Left left, const float* panel, int64_t steps, float* tile) {
  multiply_tile<Dot, Vectors>(left, panel, kPanelWidth, steps, [tile](int r, int v, Vec sum) {
    sum.store(tile + r * kPanelWidth + v * kLanes);
  });
}

// One pass over the output: the part [first, first + depth) of the summed dimension.
template <class T>
class GemmPass {
 public:
  GemmPass(const GemmArgs& args, const Epilogue& epilogue, int64_t first, int64_t depth)
      : a_(args.a),
        b_(args.b),
        epilogue_(epilogue),
        first_(first),
        depth_(depth),
        steps_(ceil_div(depth, Dot::kPerWord)),
        strips_(ceil_div(a_.rows, kStripRows)),
        panels_(ceil_div(b_.cols, kPanelWidth)),
        blocks_(count_blocks()) {}

  void run() const {
    parallel_for(blocks_ * strips_, [this](int64_t task) { multiply(task / strips_, task % strips_ * kStripRows); });
  }

 private:
  using Dot = DotFor<T>;

  int64_t count_blocks() const {
    const int64_t block_bytes = std::min(l2_cache_bytes() * 5 / 8, kThreadScratchBytes - kStripWords * 4);
    const int64_t blocks = ceil_div(panels_, std::max<int64_t>(block_bytes / (steps_ * kPanelWidth * 4), 1));
    // Threads that share a block each pack it, and threads on different blocks each read all of a.
    // So the larger operand is the one to divide.
    if (a_.rows >= b_.cols) return blocks;
    return std::min(panels_, round_up(blocks, thread_count()));
  }

  const T* a_at(int64_t row) const { return row_of<T>(a_, row) + first_ * a_.col_stride; }

  const float* packed_block(int64_t col, int64_t cols) const {
    thread_local std::pair<uint64_t, int64_t> held{0, 0};
    float* block = thread_scratch() + kStripWords;
    if (std::exchange(held, {id_, col}) == std::pair(id_, col)) return block;
    const T* from = row_of<T>(b_, first_) + col * b_.col_stride;
    if (b_.col_stride == 1) {
      pack_interleaved(from, b_.row_stride, cols, depth_, block, kPanelWidth);
    } else {
      pack_transposed(from, b_.col_stride, cols, depth_, block, kPanelWidth);
    }
    return block;
  }

  Prefetcher prefetcher_for_strip(int64_t row, int64_t calls) const {
    constexpr auto kSize = static_cast<int64_t>(sizeof(T));
    if (row >= a_.rows) row = 0;
    const int64_t rows = std::min(kStripRows, a_.rows - row);
    if (a_.col_stride == 1) return {a_at(row), rows, depth_ * kSize, a_.row_stride * kSize, calls};
    return {a_at(row), depth_, rows * kSize, a_.col_stride * kSize, calls};
  }

  void multiply(int64_t block, int64_t strip_row) const {
    const int64_t block_col = panels_ * block / blocks_ * kPanelWidth;
    const int64_t block_cols = std::min(panels_ * (block + 1) / blocks_ * kPanelWidth, b_.cols) - block_col;
    const int64_t strip_rows = std::min(kStripRows, a_.rows - strip_row);
    const float* panels = packed_block(block_col, block_cols);

    // A transposed strip is packed in groups of rows that fill whole vectors and whole tiles.
    constexpr int64_t kGroup = std::max(kLanes, kTileRows);
    float* buffer = thread_scratch();
    const bool transposed = a_.col_stride != 1;
    if (transposed) pack_interleaved(a_at(strip_row), a_.col_stride, strip_rows, depth_, buffer, kGroup);
    Prefetcher next_strip = prefetcher_for_strip(
        strip_row + kStripRows, ceil_div(strip_rows, kTileRows) * ceil_div(block_cols, kPanelWidth));

    for (int64_t r = 0; r < strip_rows; r += kTileRows) {
      const int64_t row = strip_row + r;
      const int64_t rows = std::min(kTileRows, strip_rows - r);
      const Left left = transposed ? Left{buffer + round_down(r, kGroup) * steps_ + r % kGroup, 1, kGroup}
                                   : left_from_rows(a_at(row), a_.row_stride, rows, depth_, buffer);
      for (int64_t c = 0; c < block_cols; c += kPanelWidth) {
        const int64_t cols = std::min(kPanelWidth, block_cols - c);
        next_strip.advance();
        epilogue_.prefetch(row, rows, block_col + c);
        alignas(64) float tile[kTileRows * kPanelWidth];
        static constexpr std::array kByWidth = {multiply_panel<Dot, 1>, multiply_panel<Dot, 2>, multiply_panel<Dot, 3>};
        kByWidth[(cols - 1) / kLanes](left, panels + c * steps_, steps_, tile);
        epilogue_.apply(tile, row, rows, block_col + c, cols);
      }
    }
  }

  static inline std::atomic<uint64_t> next_id{1};

  const uint64_t id_ = next_id++;  // Tells a thread whether its packed block is of this pass.
  const Matrix a_;
  const Matrix b_;
  const Epilogue epilogue_;
  const int64_t first_;
  const int64_t depth_;
  const int64_t steps_;
  const int64_t strips_;
  const int64_t panels_;
  const int64_t blocks_;
};

inline void gemm(const GemmArgs& args) {
  const int64_t depth = args.a.cols;
  const int64_t passes = depth <= kMaxSinglePassDepth ? 1 : ceil_div(depth, kPassDepth);
  const int64_t pass_depth = round_up(ceil_div(depth, passes), 32);
  for (int64_t first = 0; first < depth; first += pass_depth) {
    const bool last = first + pass_depth >= depth;
    const Epilogue epilogue{.out = last ? args.out : args.partial,
                            .addend = first == 0 ? args.addend : args.partial,
                            .bias = first == 0 ? args.bias : Matrix{}};
    with_type(args.a.dtype, [&]<class T>(T) {
      GemmPass<T>(args, epilogue, first, std::min(pass_depth, depth - first)).run();
    });
  }
}

inline double spin_multiply_add(DType dtype, int64_t rounds) {
  constexpr int64_t kTasksPerThread = 64;
  const int64_t tasks = thread_count() * kTasksPerThread;
  return with_type(dtype, [&]<class T>(T) {
    using Dot = DotFor<T>;
    constexpr int kChains = kTileRows * kTileVectors;
    parallel_for(tasks, [rounds](int64_t task) {
      // The chains start apart and end in memory, so the compiler can neither merge nor drop them.
      float* memory = thread_scratch();
      Vec sums[kChains];
#pragma GCC unroll 32
      for (int i = 0; i < kChains; ++i) sums[i] = Vec(static_cast<float>(i + task));
      const Vec factor(1 / static_cast<float>(task + 3));
      for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 32
        for (Vec& sum : sums) sum = Dot::multiply_add(factor, factor, sum);
      }
#pragma GCC unroll 32
      for (int i = 0; i < kChains; ++i) sums[i].store(memory + i * kLanes);
    });
    return static_cast<double>(tasks * rounds * kChains * kLanes * Dot::kPerWord * 2);
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
