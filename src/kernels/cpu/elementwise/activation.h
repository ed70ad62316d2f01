#pragma once

#include "kernels/cpu/simd.h"

// The backward pass also writes the forward result, which the next weight's gradient needs. So that
// result is never saved, and the exponential is evaluated once for both.
namespace headrace::cpu::HEADRACE_ISA {

// Calls body(row, x, out, d_out, d_x) for each row. The last two are null in the forward pass.
template <class Body>
void for_each_activation_row(const ActivationArgs& args, const Body& body) {
  const bool backward = args.d_out.data != nullptr;
  with_type(args.x.dtype, [&]<class T>(T) {
    parallel_ranges(args.x.rows, rows_per_task(args.x.cols), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        body(row, row_of<T>(args.x, row), row_of<T>(args.out, row),
             backward ? row_of<T>(args.d_out, row) : nullptr,
             backward ? row_of<T>(args.d_x, row) : nullptr);
      }
    });
  });
}

// A curve's values and slopes. tanh(z) is written as 2 sigmoid(2z) - 1.
HEADRACE_INLINE std::pair<Vec, Vec> on_curve(Curve curve, float limit, Vec x) {
  if (curve == Curve::kGelu) {
    const Vec square = x * x;
    const Vec open = sigmoid(x * fmadd(square, Vec(kGeluCubic), Vec(kGeluLinear)));
    const Vec inner_slope = fmadd(square, Vec(3 * kGeluCubic), Vec(kGeluLinear));
    return {x * open, fmadd(x * open * (Vec(1) - open), inner_slope, open)};
  }
  const Vec open = sigmoid(curve == Curve::kCap ? x * Vec(2 / limit) : x);
  if (curve == Curve::kSilu) return {x * open, fmadd(x * open, Vec(1) - open, open)};
  if (curve == Curve::kSigmoid) return {open, open * (Vec(1) - open)};
  return {fmadd(open, Vec(2 * limit), Vec(-limit)), Vec(4) * open * (Vec(1) - open)};
}

inline void activate(const ActivationArgs& args) {
  const Curve curve = args.curve;
  const float limit = args.limit;
  for_each_activation_row(
      args, [&]<class T>(int64_t row, const T* x, T* out, const T* d_out, T* d_x) {
        const T* factors = args.factor.data != nullptr ? row_of<T>(args.factor, row) : nullptr;
        T* d_factors = args.d_factor.data != nullptr ? row_of<T>(args.d_factor, row) : nullptr;
        for_each_vector(args.out.cols, [&](int64_t at, int64_t count) {
          const auto [value, slope] = on_curve(curve, limit, load(x + at, count));
          const Vec factor = factors != nullptr ? load(factors + at, count) : Vec(1);
          if (d_out != nullptr) {
            const Vec d_y = load(d_out + at, count);
            store(d_x + at, d_y * factor * slope, count);
            if (d_factors != nullptr) store(d_factors + at, d_y * value, count);
          }
          store(out + at, value * factor, count);
        });
      });
}

}  // namespace headrace::cpu::HEADRACE_ISA
