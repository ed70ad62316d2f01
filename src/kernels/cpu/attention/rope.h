#pragma once

#include "kernels/cpu/simd.h"

namespace headrace::cpu::HEADRACE_ISA {

inline void rope(const Matrix& x, const Matrix& table, int64_t head_dim, bool inverse) {
  const int64_t half = table.cols / 2;
  const Vec direction(inverse ? -1.0F : 1.0F);
  with_type(x.dtype, [&]<class T>(T) {
    parallel_ranges(x.rows, rows_per_task(x.cols), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float* angles = row_of<float>(table, row);
        for (int64_t col = 0; col < x.cols; col += head_dim) {
          T* head = row_of<T>(x, row) + col;
          for_each_vector(half, [&](int64_t at, int64_t count) {
            const Vec cos = load(angles + at, count);
            const Vec sin = load(angles + half + at, count) * direction;
            const Vec first = load(head + at, count);
            const Vec second = load(head + half + at, count);
            store(head + at, first * cos - second * sin, count);
            store(head + half + at, second * cos + first * sin, count);
          });
        }
      }
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
