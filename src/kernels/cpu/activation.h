#pragma once

#include "kernels/cpu/simd.h"

// The backward pass also writes the forward result, which the next weight's gradient needs. So that
// result is never saved, and the exponential is evaluated once for both.
namespace headrace::cpu::HEADRACE_ISA {

// Calls body(x, out, d_out, d_x) for each row. The last two are null in the forward pass.
template <class Body>
void for_each_activation_row(const ActivationArgs& args, const Body& body) {
  const bool backward = args.d_out.data != nullptr;
  with_type(args.x.dtype, [&]<class T>(T) {
    parallel_ranges(args.x.rows, rows_per_task(args.x.cols), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        body(row_of<T>(args.x, row), row_of<T>(args.out, row),
             backward ? row_of<T>(args.d_out, row) : nullptr,
             backward ? row_of<T>(args.d_x, row) : nullptr);
      }
    });
  });
}

inline void swiglu(const ActivationArgs& args) {
  const int64_t width = args.out.cols;
  for_each_activation_row(args, [width]<class T>(const T* x, T* out, const T* d_out, T* d_x) {
    for_each_vector(width, [&](int64_t at, int64_t count) {
      const Vec gate = load(x + at, count);
      const Vec up = load(x + width + at, count);
      const Vec open = sigmoid(gate);
      const Vec silu = gate * open;
      if (d_out != nullptr) {
        const Vec d_y = load(d_out + at, count);
        store(d_x + at, d_y * up * fmadd(silu, Vec(1) - open, open), count);
        store(d_x + width + at, d_y * silu, count);
      }
      store(out + at, silu * up, count);
    });
  });
}

// The tanh form, with (1 + tanh(z)) / 2 written as sigmoid(2z).
inline void gelu(const ActivationArgs& args) {
  const int64_t width = args.out.cols;
  for_each_activation_row(args, [width]<class T>(const T* x, T* out, const T* d_out, T* d_x) {
    for_each_vector(width, [&](int64_t at, int64_t count) {
      const Vec value = load(x + at, count);
      const Vec square = value * value;
      const Vec open = sigmoid(value * fmadd(square, Vec(kGeluCubic), Vec(kGeluLinear)));
      const Vec result = value * open;
      if (d_out != nullptr) {
        const Vec slope = fmadd(square, Vec(3 * kGeluCubic), Vec(kGeluLinear));
        store(d_x + at, load(d_out + at, count) * fmadd(result * (Vec(1) - open), slope, open),
              count);
      }
      store(out + at, result, count);
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
