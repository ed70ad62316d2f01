#pragma once

#include <cmath>

#include "kernels/cpu/simd.h"

// RMSNorm and LayerNorm. The backward pass recomputes the statistics from x, which it reads anyway.
namespace headrace::cpu::HEADRACE_ISA {

// Turns one vector of x into its normalised form, with zeros in the lanes past its end.
template <class T>
class Normaliser {
 public:
  Normaliser(const NormArgs& args, const T* x) : x_(x) {
    const int64_t width = args.weight.cols;
    if (args.bias.data != nullptr) {
      Vec sum(0);
      for_each_vector(width, [&](int64_t at, int64_t count) { sum = sum + load(x + at, count); });
      mean_ = sum_lanes(sum) / static_cast<float>(width);
    }
    Vec squares(0);
    for_each_vector(width, [&](int64_t at, int64_t count) {
      const Vec centred = (*this)(at, count);
      squares = fmadd(centred, centred, squares);
    });
    scale_ = 1 / std::sqrt(sum_lanes(squares) / static_cast<float>(width) + args.epsilon);
  }

  HEADRACE_INLINE Vec operator()(int64_t at, int64_t count) const {
    return Vec::set(Vec(0), (load(x_ + at, count) - Vec(mean_)) * Vec(scale_), count);
  }

  float scale() const { return scale_; }

 private:
  const T* x_;
  float mean_ = 0;
  float scale_ = 1;
};

inline void norm(const NormArgs& args, const Matrix& out) {
  const int64_t width = args.weight.cols;
  with_type(args.x.dtype, [&]<class T>(T) {
    const T* weight = row_of<T>(args.weight, 0);
    const T* bias = static_cast<const T*>(args.bias.data);
    parallel_ranges(args.x.rows, rows_per_task(args.x.cols), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t col = 0; col < args.x.cols; col += width) {
          const Normaliser<T> normalised(args, row_of<T>(args.x, row) + col);
          T* to = row_of<T>(out, row) + col;
          for_each_vector(width, [&](int64_t at, int64_t count) {
            const Vec shift = bias != nullptr ? load(bias + at, count) : Vec(0);
            store(to + at,
                  fmadd(normalised(at, count), load(weight + at, count) + Vec(args.offset), shift),
                  count);
          });
        }
      }
    });
  });
}

template <class T, class Gradient>
void norm_vector_backward(const NormArgs& args, const NormGradients& gradients, int64_t row,
                          int64_t col, float* sums) {
  const int64_t width = args.weight.cols;
  const bool centred = args.bias.data != nullptr;
  const Normaliser<T> normalised(args, row_of<T>(args.x, row) + col);
  const T* weight = row_of<T>(args.weight, 0);
  const Gradient* d_out = row_of<Gradient>(gradients.d_out, row) + col;
  Vec along(0);
  Vec total(0);
  for_each_vector(width, [&](int64_t at, int64_t count) {
    const Vec d_y = load(d_out + at, count);
    const Vec unit = normalised(at, count);
    store(sums + at, fmadd(d_y, unit, load(sums + at, count)), count);
    if (centred) store(sums + width + at, d_y + load(sums + width + at, count), count);
    const Vec d_unit = d_y * (load(weight + at, count) + Vec(args.offset));
    along = fmadd(d_unit, unit, along);
    total = total + d_unit;
  });
  const Vec mean_along(sum_lanes(along) / static_cast<float>(width));
  const Vec mean(centred ? sum_lanes(total) / static_cast<float>(width) : 0.0F);
  const T* addend =
      gradients.addend.data != nullptr ? row_of<T>(gradients.addend, row) + col : nullptr;
  T* d_x = row_of<T>(gradients.d_x, row) + col;
  for_each_vector(width, [&](int64_t at, int64_t count) {
    const Vec d_unit = load(d_out + at, count) * (load(weight + at, count) + Vec(args.offset));
    const Vec inner = d_unit - mean - normalised(at, count) * mean_along;
    const Vec rest = addend != nullptr ? load(addend + at, count) : Vec(0);
    store(d_x + at, fmadd(inner, Vec(normalised.scale()), rest), count);
  });
}

inline void norm_backward(const NormArgs& args, const NormGradients& gradients) {
  const int64_t width = args.weight.cols;
  with_type(args.x.dtype, [&]<class T>(T) {
    with_type(gradients.d_out.dtype, [&]<class Gradient>(Gradient) {
      parallel_ranges(args.x.rows, kNormRowsPerSum, [&](int64_t begin, int64_t end) {
        float* sums = gradients.sums + begin / kNormRowsPerSum * 2 * width;
        std::fill_n(sums, 2 * width, 0.0F);
        for (int64_t row = begin; row < end; ++row) {
          for (int64_t col = 0; col < args.x.cols; col += width) {
            norm_vector_backward<T, Gradient>(args, gradients, row, col, sums);
          }
        }
      });
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
