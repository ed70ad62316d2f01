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

// The normal distribution's tail is its density times a polynomial, to 1e-7 (Abramowitz and
// Stegun, 26.2.17).
HEADRACE_INLINE std::pair<Vec, Vec> on_exact_gelu(Vec x) {
  const Vec density = exp(x * x * Vec(-0.5F)) * Vec(kNormalDensity);
  const Vec t = Vec(1) / fmadd(x.abs(), Vec(0.2316419F), Vec(1));
  Vec sum(1.330274429F);
  for (const float term : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    sum = fmadd(sum, t, Vec(term));
  }
  const Vec tail = density * sum * t;
  const Vec below = Vec::blendv(tail, Vec(1) - tail, x > Vec(0));
  return {x * below, fmadd(x, density, below)};
}

// A curve's values and slopes. tanh(z) is written as 2 sigmoid(2z) - 1.
HEADRACE_INLINE std::pair<Vec, Vec> on_curve(Curve curve, float limit, Vec x) {
  if (curve == Curve::kExactGelu) return on_exact_gelu(x);
  if (curve == Curve::kRelu) {
    const Vec open = Vec::blendv(Vec(0), Vec(1), x > Vec(0));
    return {x * open, open};
  }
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
