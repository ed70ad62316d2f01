#pragma once

#include "kernels/cpu/elementwise/noise.h"

namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int64_t kElementsPerTask = 16384;

inline void round_gradient(const Matrix& sum, const Matrix& out, double* totals) {
  constexpr int64_t kRun = 4096;  // Squares leave fp32 after this many, before they lose digits.
  const int64_t grain = round_up(ceil_div(sum.cols, kSquareSums), kElementsPerTask);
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
}

HEADRACE_INLINE IntVec rounding_thresholds(IntVec index) {
  const IntVec mixed = index * IntVec(kThresholdFirstFactor);
  const IntVec hash = (mixed ^ (mixed >> IntVec(kThresholdFold))) * IntVec(kThresholdSecondFactor);
  return (hash >> IntVec(16)) & IntVec(0xffff);
}

// Rounds up or down at random, so that the expected value is exact. `random` has 16 bits.
HEADRACE_INLINE void store_stochastic(Bf16* to, Vec values, IntVec random, int64_t count) {
  store_halves(to, (as_bits(values) + random) >> IntVec(16), count);
}

// Moves the weights from `at` on by the moments, which it first brings up to date.
template <class T>
HEADRACE_INLINE void adamw_vector(const AdamWArgs& args, int64_t at, int64_t count, Vec& first,
                                  Vec& second) {
  T* weights = row_of<T>(args.weights, 0) + at;
  const Vec g = load(row_of<T>(args.gradient, 0) + at, count) * Vec(args.gradient_scale);
  first = fmadd(g - first, Vec(args.one_minus_beta1), first);
  second = fmadd(g * g, Vec(args.one_minus_beta2), second * Vec(args.beta2));
  const Vec direction = first / fmadd(second.sqrt(), Vec(1 / args.root_bias), Vec(args.epsilon));
  const auto moved = [&](Vec master) {
    return fmadd(direction, Vec(-args.step_size), master * Vec(args.decay_factor));
  };
  const Vec weight = load(weights, count);
  if constexpr (std::is_same_v<T, float>) {
    store(weights, moved(weight), count);
  } else if (args.low == nullptr) {
    store_stochastic(weights, moved(weight), high_half(noise(at, args.weight_key)), count);
  } else {
    const IntVec threshold = rounding_thresholds(indices_from(at));
    const IntVec rest = low_half(load_halves(args.low + at, count) + threshold);
    const Vec master = moved(as_floats(as_bits(weight) + rest - threshold));
    store_stochastic(weights, master, threshold, count);
    store_halves(args.low + at, as_bits(master), count);
  }
}

template <class T, class Moment>
void adamw_range(const AdamWArgs args, int64_t begin, int64_t end) {
  auto* firsts = static_cast<Moment*>(args.first_moment);
  auto* seconds = static_cast<Moment*>(args.second_moment);
  for_each_vector(end - begin, [&](int64_t offset, int64_t count) {
    const int64_t at = begin + offset;
    Vec first = load(firsts + at, count);
    Vec second = load(seconds + at, count);
    adamw_vector<T>(args, at, count, first, second);
    if constexpr (std::is_same_v<Moment, float>) {
      store(firsts + at, first, count);
      store(seconds + at, second, count);
    } else {
      const IntVec random = noise(at, args.moment_key);
      store_stochastic(firsts + at, first, high_half(random), count);
      store_stochastic(seconds + at, second, low_half(random), count);
    }
  });
}

// A share from 0 to 1 as a code from 0 to `Top`, and back. Code 0 is the smallest share, not zero.
template <int32_t Top>
HEADRACE_INLINE IntVec to_code(Vec share, IntVec random) {
  const IntVec rounded =
      (as_bits(share) + (random << IntVec(kByteShift - 16))) >> IntVec(kByteShift);
  return at::vec::clamp(rounded - IntVec(kByteOne - Top), IntVec(0), IntVec(Top));
}

template <int32_t Top>
HEADRACE_INLINE Vec from_code(IntVec code) {
  return as_floats((code + IntVec(kByteOne - Top)) << IntVec(kByteShift));
}

// A first moment with code 0 is zero. A second moment never is, as that would blow up the step.
template <class T>
void adamw_block(const AdamWArgs& args, int64_t begin, int64_t size) {
  uint8_t* first_codes = static_cast<uint8_t*>(args.first_moment) + begin;
  uint8_t* second_codes = static_cast<uint8_t*>(args.second_moment) + begin;
  float* scales = args.scales + begin / kMomentBlock * 2;
  alignas(64) float firsts[kMomentBlock];
  alignas(64) float seconds[kMomentBlock];
  Vec largest_first(0);
  Vec largest_second(0);
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const IntVec code = load_bytes(first_codes + at, count);
    const IntVec magnitude = code & IntVec(127);
    const IntVec share = as_bits(from_code<127>(magnitude)) & (magnitude > IntVec(0));
    Vec first = as_floats(share | ((code ^ magnitude) << IntVec(24))) * Vec(scales[0]);
    Vec second = from_code<255>(load_bytes(second_codes + at, count)) * Vec(scales[1]);
    adamw_vector<T>(args, begin + at, count, first, second);
    store(firsts + at, first);
    store(seconds + at, second);
    largest_first = Vec::set(largest_first, larger(largest_first, first.abs()), count);
    largest_second = Vec::set(largest_second, larger(largest_second, second), count);
  });
  scales[0] = max_lanes(largest_first);
  scales[1] = max_lanes(largest_second);
  const auto inverse = [](float scale) { return Vec(scale > 0 ? 1 / scale : 0); };
  const Vec first_factor = inverse(scales[0]);
  const Vec second_factor = inverse(scales[1]);
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const IntVec random = noise(begin + at, args.moment_key);
    const Vec first = load(firsts + at);
    const IntVec sign = (as_bits(first) >> IntVec(24)) & IntVec(128);
    store_bytes(first_codes + at,
                sign | to_code<127>(first.abs() * first_factor, high_half(random)), count);
    store_bytes(second_codes + at,
                to_code<255>(load(seconds + at) * second_factor, low_half(random)), count);
  });
}

inline void adamw(const AdamWArgs& args) {
  static_assert(kElementsPerTask % kMomentBlock == 0);
  with_type(args.weights.dtype, [&]<class T>(T) {
    parallel_ranges(args.weights.cols, kElementsPerTask, [&](int64_t begin, int64_t end) {
      if (args.moments == Moments::kF32) {
        adamw_range<T, float>(args, begin, end);
      } else if (args.moments == Moments::kBF16) {
        adamw_range<T, Bf16>(args, begin, end);
      } else {
        const AdamWArgs own = args;  // A copy that the stores cannot alias.
        for (int64_t at = begin; at < end; at += kMomentBlock) {
          adamw_block<T>(own, at, std::min(kMomentBlock, end - at));
        }
      }
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
