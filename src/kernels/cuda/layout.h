#pragma once

#include <cstdint>

#include "kernels/kernels.h"

// Which thread takes which values. All index arithmetic is here, in 64 bits, where CPU tests can
// run it at sizes that they could never allocate.
//
// A thread works on runs: up to kRun neighbouring values of one row, which for bf16 is one access
// of 16 bytes.
namespace headrace::cuda {

inline constexpr int kRun = 8;
inline constexpr int kLanes = 32;
inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kLanes;
inline constexpr int64_t kMaxBlocks = INT32_MAX;

HEADRACE_ANYWHERE int64_t groups_of(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

HEADRACE_ANYWHERE int64_t thread_number(unsigned block, unsigned thread) {
  return static_cast<int64_t>(block) * kThreads + thread;
}

// The values of the run at `first` that a row of `width` has: from 0 to kRun.
HEADRACE_ANYWHERE int run_length(int64_t first, int64_t width) {
  if (first >= width) return 0;
  return width - first < kRun ? static_cast<int>(width - first) : kRun;
}

struct Place {
  int64_t row = 0;
  int64_t col = 0;

  HEADRACE_ANYWHERE Place operator+(int64_t cols) const { return {row, col + cols}; }
};

HEADRACE_ANYWHERE int64_t offset_bytes(const Matrix& matrix, Place place) {
  return (place.row * matrix.row_stride + place.col) * (matrix.dtype == DType::kF32 ? 4 : 2);
}

// Rows that each hold `per_row` vectors of `width` values, `pitch` apart.
struct Vectors {
  int64_t rows = 0;
  int64_t per_row = 1;
  int64_t width = 0;
  int64_t pitch = 0;

  HEADRACE_ANYWHERE int64_t count() const { return rows * per_row; }
  HEADRACE_ANYWHERE Place start(int64_t vector) const {
    return {vector / per_row, vector % per_row * pitch};
  }
};

// A thread's run, where each thread takes one.
struct Share {
  Place place;
  int64_t first = 0;  // Within its vector.
  int length = 0;     // 0 for the threads that are left over.
};

HEADRACE_ANYWHERE int64_t blocks_for_runs(const Vectors& vectors) {
  return groups_of(vectors.count() * groups_of(vectors.width, kRun), kThreads);
}

HEADRACE_ANYWHERE Share share_of(const Vectors& vectors, int64_t thread) {
  const int64_t runs = groups_of(vectors.width, kRun);
  const int64_t vector = thread / runs;
  if (vector >= vectors.count()) return {};
  const int64_t first = thread % runs * kRun;
  return {vectors.start(vector) + first, first, run_length(first, vectors.width)};
}

// A block's part of sums over columns: one warp's width of the vectors in kNormRowsPerSum rows.
struct Band {
  int64_t sum = 0;
  int64_t first = 0;  // Within a vector.
  int64_t begin_vector = 0;
  int64_t end_vector = 0;
};

inline constexpr int kWarpColumns = kLanes * kRun;

HEADRACE_ANYWHERE int64_t blocks_for_bands(const Vectors& vectors) {
  return groups_of(vectors.rows, kNormRowsPerSum) * groups_of(vectors.width, kWarpColumns);
}

HEADRACE_ANYWHERE Band band_of(const Vectors& vectors, unsigned block) {
  const int64_t bands = groups_of(vectors.width, kWarpColumns);
  const int64_t sum = block / bands;
  const int64_t end = (sum + 1) * kNormRowsPerSum;
  return {sum, block % bands * kWarpColumns, sum * kNormRowsPerSum * vectors.per_row,
          (end < vectors.rows ? end : vectors.rows) * vectors.per_row};
}

}  // namespace headrace::cuda
