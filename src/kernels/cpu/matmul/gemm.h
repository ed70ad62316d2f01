#pragma once

#include "base/system.h"
#include "kernels/cpu/matmul/operands.h"
#include "kernels/cpu/scratch.h"

// out = a b + addend + bias, for operands in either orientation.
//
// The threads pack a block of b's columns together, and share it in the last-level cache. Each then
// packs a band of a's rows into its own L2, and takes it past the block sliver by sliver. The depth
// is taken in one pass when it can be, so each output is finished, and rounded, at once.
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kSliversPerTask = 4;
// A band is packed in groups of rows that fill whole vectors and whole tiles.
inline constexpr int64_t kRowGroup = std::max(kLanes, kTileRows);
inline constexpr int64_t kMaxBandRows = 96;
// The depth of a pass when there must be several.
inline constexpr int64_t kPassDepth = 768;

static_assert(kMaxBandRows * 2 * padded_row_words(kMaxSinglePassDepth) * 4 <= kThreadScratchBytes);

inline int64_t pass_depth(int64_t depth) {
  const int64_t passes = depth <= kMaxSinglePassDepth ? 1 : ceil_div(depth, kPassDepth);
  return round_up(ceil_div(depth, passes), 32);
}

// A part of the output.
struct Corner {
  int64_t row, rows, col, cols;
};

// What happens to a tile's sums in one pass.
struct Epilogue {
  Matrix out;
  Matrix addend;
  Matrix bias;

  HEADRACE_INLINE void prefetch(int64_t row, int64_t col) const {
    const auto ask_for = [&](const Matrix& matrix) {
      const int64_t size = size_of(matrix.dtype);
      const char* start = static_cast<char*>(matrix.data) + (row * matrix.row_stride + col) * size;
      for (int64_t r = 0; r < kTileRows; ++r, start += matrix.row_stride * size) {
        // The line that a row starts in came with the sliver before.
        for (int64_t at = kTileColumns * size - 1; at >= 0; at -= kLineBytes) {
          __builtin_prefetch(start + at, 1);
        }
      }
    };
    ask_for(out);
    if (addend.data != nullptr && addend.data != out.data) ask_for(addend);
  }

  // The rows of `sums` are Stride apart.
  template <int64_t Stride>
  HEADRACE_INLINE void add(float* sums, const Corner& corner) const {
    const auto add_to = [](float* sum, const auto* from, int64_t count) {
      store(sum, load(sum) + load(from, count));
    };
    for_each<Stride>(sums, corner, bias, 0, add_to);
    for_each<Stride>(sums, corner, addend, addend.row_stride, add_to);
  }

  template <int64_t Stride>
  HEADRACE_INLINE void write(float* sums, const Corner& corner) const {
    for_each<Stride>(
        sums, corner, out, out.row_stride,
        [](const float* sum, auto* to, int64_t count) { store(to, load(sum), count); });
  }

  // `extra` is null, or a second tile to add.
  HEADRACE_INLINE void apply(float* tile, float* extra, const Corner& corner) const {
    if (extra == nullptr) {
      add<kTileColumns>(tile, corner);
    } else {
      Epilogue{.bias = bias}.add<kTileColumns>(tile, corner);
      Epilogue{.addend = addend}.add<kTileColumns>(extra, corner);
      Epilogue{.addend = {extra, DType::kF32, 0, 0, kTileColumns}}.add<kTileColumns>(
          tile, {0, corner.rows, 0, corner.cols});
    }
    write<kTileColumns>(tile, corner);
  }

  // With constant sizes, all of the above unrolls.
  [[gnu::flatten, gnu::noinline]] void apply_whole(float* __restrict tile, float* __restrict extra,
                                                   int64_t row, int64_t col) const {
    apply(tile, extra, {row, kTileRows, col, kTileColumns});
  }

 private:
  template <int64_t Stride, class Body>
  HEADRACE_INLINE static void for_each(float* sums, Corner corner, const Matrix& matrix,
                                       int64_t stride, const Body& body) {
    if (matrix.data == nullptr) return;
    with_type(matrix.dtype, [&]<class T>(T) {
      T* start = static_cast<T*>(matrix.data) + corner.row * stride + corner.col;
      for (int64_t r = 0; r < corner.rows; ++r) {
        for_each_vector(corner.cols, [&](int64_t at, int64_t count) {
          body(sums + r * Stride + at, start + r * stride + at, count);
        });
      }
    });
  }
};

// One pass over the output: the part [first, first + depth) of the summed dimension.
template <class T>
class GemmPass {
 public:
  GemmPass(const GemmArgs& args, const Epilogue& epilogue, int64_t first, int64_t depth)
      : rows_(args.a.rows),
        cols_(args.b.cols),
        epilogue_(epilogue),
        main_(args.a, args.b, args.b_in_panels, first, depth),
        extra_(args.extra_a, args.extra_b, args.extra_b_in_panels, 0,
               first == 0 ? args.extra_a.cols : 0),
        band_rows_(std::clamp(round_down(l2_cache_bytes() * 3 / 8 / (steps() * 4), kRowGroup),
                              kRowGroup, kMaxBandRows)) {}

  void run() const {
    const int64_t all_slivers = ceil_div(cols_, kTileColumns);
    const int64_t blocks =
        ceil_div(all_slivers, kSharedScratchBytes / (steps() * kTileColumns * 4));
    for (int64_t index = 0; index < blocks; ++index) {
      const int64_t col = all_slivers * index / blocks * kTileColumns;
      const int64_t cols = std::min(all_slivers * (index + 1) / blocks * kTileColumns, cols_) - col;
      const int64_t slivers = ceil_div(cols, kTileColumns);
      const Block block{shared_scratch(), shared_scratch() + slivers * kTileColumns * main_.steps(),
                        col, cols};
      main_.pack_block(col, cols, block.slivers);
      if (extra_.steps() > 0) extra_.pack_block(col, cols, block.extra_slivers);
      const int64_t parts = ceil_div(slivers, kSliversPerTask);
      parallel_for(ceil_div(rows_, band_rows_) * parts, [&](int64_t task) {
        const int64_t part = task % parts;
        multiply(block, task / parts * band_rows_, slivers * part / parts,
                 slivers * (part + 1) / parts);
      });
    }
  }

 private:
  struct Block {
    float* slivers;
    float* extra_slivers;
    int64_t col;
    int64_t cols;
  };

  int64_t steps() const { return main_.steps() + extra_.steps(); }
  float* extra_band() const { return thread_scratch() + band_rows_ * main_.row_words(); }

  // Into the thread's scratch memory, unless its last task left it there.
  void pack_band(int64_t row, int64_t rows) const {
    thread_local std::pair<uint64_t, int64_t> held{0, 0};
    if (std::exchange(held, {id_, row}) == std::pair(id_, row)) return;
    main_.pack_band(row, rows, thread_scratch());
    if (extra_.steps() > 0) extra_.pack_band(row, rows, extra_band());
  }

  // A band by the slivers from `begin` up to `end`.
  void multiply(const Block& block, int64_t band_row, int64_t begin, int64_t end) const {
    const int64_t band_rows = std::min(band_rows_, rows_ - band_row);
    pack_band(band_row, band_rows);
    const float* band = thread_scratch();
    const float* other_band = extra_band();

    for (int64_t c = begin * kTileColumns; c < end * kTileColumns; c += kTileColumns) {
      const int64_t col = block.col + c;
      const int64_t cols = std::min(kTileColumns, block.cols - c);
      for (int64_t r = 0; r < band_rows; r += kTileRows) {
        const int64_t rows = std::min(kTileRows, band_rows - r);
        epilogue_.prefetch(band_row + r, col);
        alignas(64) float tile[kTileRows * kTileColumns];
        alignas(64) float other[kTileRows * kTileColumns];
        float* extra = extra_.steps() > 0 ? other : nullptr;
        main_.multiply(band, r, block.slivers, c, cols, tile);
        if (extra != nullptr) extra_.multiply(other_band, r, block.extra_slivers, c, cols, extra);
        if (rows == kTileRows && cols == kTileColumns) {
          epilogue_.apply_whole(tile, extra, band_row + r, col);
        } else {
          epilogue_.apply(tile, extra, {band_row + r, rows, col, cols});
        }
      }
    }
  }

  static inline std::atomic<uint64_t> next_id{1};

  const uint64_t id_ = next_id++;  // Tells a thread whether its packed band is of this pass.
  const int64_t rows_;
  const int64_t cols_;
  const Epilogue epilogue_;
  const Operands<T> main_;
  const Operands<T> extra_;
  const int64_t band_rows_;
};

inline void gemm(const GemmArgs& args) {
  const int64_t depth = args.a.cols;
  const int64_t step = pass_depth(depth);
  for (int64_t first = 0; first < depth; first += step) {
    const bool last = first + step >= depth;
    const Epilogue epilogue{.out = last ? args.out : args.partial,
                            .addend = first == 0 ? args.addend : args.partial,
                            .bias = first == 0 ? args.bias : Matrix{}};
    with_type(args.a.dtype, [&]<class T>(T) {
      GemmPass<T>(args, epilogue, first, std::min(step, depth - first)).run();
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
