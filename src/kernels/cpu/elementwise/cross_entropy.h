#pragma once

#include <cmath>
#include <limits>

#include "kernels/cpu/simd.h"

namespace headrace::cpu::HEADRACE_ISA {

inline void softmax_totals(const SoftmaxArgs& args) {
  const int64_t size = args.logits.cols;
  const auto add_row = [&](int64_t row) {
    const float* logits = row_of<float>(args.logits, row);
    auto* totals = row_of<float>(args.totals, row);
    if (args.first_id == 0) {
      totals[0] = std::numeric_limits<float>::lowest();
      totals[1] = totals[2] = 0;
    }
    const int64_t target = args.targets[row] - args.first_id;
    if (target >= 0 && target < size) totals[2] = logits[target];

    Vec maxima(totals[0]);
    for_each_vector(size, [&](int64_t at, int64_t count) {
      maxima = Vec::set(maxima, larger(maxima, load(logits + at, count)), count);
    });
    const float maximum = max_lanes(maxima);

    // Summed in short runs: after a large term, fp32 would drop a long tail of small ones.
    constexpr int64_t kRun = 1024;
    double total = totals[1] * std::exp(static_cast<double>(totals[0]) - maximum);
    for (int64_t first = 0; first < size; first += kRun) {
      Vec sum(0);
      for_each_vector(std::min(kRun, size - first), [&](int64_t at, int64_t count) {
        sum = sum + Vec::set(Vec(0), exp(load(logits + first + at, count) - Vec(maximum)), count);
      });
      total += sum_lanes(sum);
    }
    totals[0] = maximum;
    totals[1] = static_cast<float>(total);
  };
  parallel_ranges(args.logits.rows, rows_per_task(size), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) add_row(row);
  });
}

inline void softmax_gradient(const SoftmaxArgs& args, const Matrix& d_logits, float scale) {
  const int64_t size = args.logits.cols;
  with_type(d_logits.dtype, [&]<class T>(T) {
    parallel_ranges(args.logits.rows, rows_per_task(size), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float* logits = row_of<float>(args.logits, row);
        const float* totals = row_of<float>(args.totals, row);
        const Vec maximum(totals[0]);
        const auto factor_at = [&, factor = Vec(scale / totals[1])](Vec logit) {
          const Vec share = logit * Vec(args.inverse_cap);
          return factor * fmadd(share, share.neg(), Vec(1));
        };
        T* out = row_of<T>(d_logits, row);
        for_each_vector(size, [&](int64_t at, int64_t count) {
          const Vec logit = load(logits + at, count);
          store(out + at, exp(logit - maximum) * factor_at(logit), count);
        });
        const int64_t target = args.targets[row] - args.first_id;
        if (target < 0 || target >= size) continue;
        store(out + target,
              (exp(Vec(totals[2]) - maximum) - Vec(totals[1])) * factor_at(Vec(totals[2])), 1);
      }
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
