#pragma once

#include <array>
#include <numeric>

#include "kernels/cpu/simd.h"

namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kElementsPerTask = 16384;

inline double round_gradient(const Matrix& sum, const Matrix& out) {
  constexpr int64_t kMaxTasks = 1024;
  constexpr int64_t kRun = 4096;  // Squares leave fp32 after this many, before they lose digits.
  std::array<double, kMaxTasks> totals{};
  const int64_t grain = round_up(ceil_div(sum.cols, kMaxTasks), kElementsPerTask);
  with_type(out.dtype, [&]<class T>(T) {
    parallel_ranges(sum.cols, grain, [&](int64_t begin, int64_t end) {
      double total = 0;
      for (int64_t first = begin; first < end; first += kRun) {
        const float* from = row_of<float>(sum, 0) + first;
        T* to = row_of<T>(out, 0) + first;
        Vec squares(0);
        for_each_vector(std::min(kRun, end - first), [&](int64_t at, int64_t count) {
          const Vec value = load(from + at, count);
          squares = fmadd(value, value, squares);
          store(to + at, value, count);
        });
        total += sum_lanes(squares);
      }
      totals[begin / grain] = total;
    });
  });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

HEADRACE_INLINE IntVec rounding_thresholds(IntVec index) {
  const IntVec mixed = index * IntVec(kThresholdFirstFactor);
  const IntVec hash = (mixed ^ (mixed >> IntVec(kThresholdFold))) * IntVec(kThresholdSecondFactor);
  return (hash >> IntVec(16)) & IntVec(0xffff);
}

template <class T>
void adamw_range(const AdamWArgs args, int64_t begin, int64_t end) {
  T* weights = row_of<T>(args.weights, 0);
  const T* gradient = row_of<T>(args.gradient, 0);
  const IntVec lanes = IntVec::arange(0, 1);
  const Vec inverse_root_bias(1 / args.root_bias);
  for_each_vector(end - begin, [&](int64_t offset, int64_t count) {
    const int64_t at = begin + offset;
    Vec master = load(weights + at, count);
    const IntVec threshold = rounding_thresholds(lanes + IntVec(static_cast<int32_t>(at)));
    if constexpr (std::is_same_v<T, Bf16>) {
      const IntVec rest = (load_halves(args.low + at, count) + threshold) & IntVec(0xffff);
      master = as_floats(as_bits(master) + rest - threshold);
    }
    const Vec g = load(gradient + at, count) * Vec(args.gradient_scale);
    Vec first = load(args.first_moment + at, count);
    first = fmadd(g - first, Vec(args.one_minus_beta1), first);
    const Vec second = fmadd(g * g, Vec(args.one_minus_beta2),
                             load(args.second_moment + at, count) * Vec(args.beta2));
    const Vec direction = first / fmadd(second.sqrt(), inverse_root_bias, Vec(args.epsilon));
    master = fmadd(direction, Vec(-args.step_size), master * Vec(args.decay_factor));
    store(args.first_moment + at, first, count);
    store(args.second_moment + at, second, count);
    if constexpr (std::is_same_v<T, Bf16>) {
      store_halves(weights + at, (as_bits(master) + threshold) >> IntVec(16), count);
      store_halves(args.low + at, as_bits(master), count);
    } else {
      store(weights + at, master, count);
    }
  });
}

inline void adamw(const AdamWArgs& args) {
  with_type(args.weights.dtype, [&]<class T>(T) {
    parallel_ranges(args.weights.cols, kElementsPerTask,
                    [&](int64_t begin, int64_t end) { adamw_range<T>(args, begin, end); });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
