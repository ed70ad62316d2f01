#pragma once

#include <cmath>
#include <limits>

#include "kernels/cpu/simd.h"

namespace headrace::cpu::HEADRACE_ISA {

// Three sweeps over a row, of which only the first reads beyond the L2 cache.
inline void cross_entropy(const CrossEntropyArgs& args) {
  const int64_t size = args.logits.cols;
  parallel_for(args.logits.rows, [&](int64_t row) {
    auto* logits = row_of<float>(args.logits, row);
    const int64_t target = args.targets[row];
    const float target_logit = logits[target];

    Vec maxima(std::numeric_limits<float>::lowest());
    for_each_vector(size, [&](int64_t at, int64_t count) {
      maxima = Vec::set(maxima, larger(maxima, load(logits + at, count)), count);
    });
    const float maximum = max_lanes(maxima);

    // Summed in short runs: after a large term, fp32 would drop a long tail of small ones.
    constexpr int64_t kRun = 1024;
    double total = 0;
    for (int64_t first = 0; first < size; first += kRun) {
      float* run = logits + first;
      Vec sum(0);
      for_each_vector(std::min(kRun, size - first), [&](int64_t at, int64_t count) {
        const Vec weight = Vec::set(Vec(0), exp(load(run + at, count) - Vec(maximum)), count);
        store(run + at, weight, count);
        sum = sum + weight;
      });
      total += sum_lanes(sum);
    }
    args.losses[row] = static_cast<float>(std::log(total)) + (maximum - target_logit);
    if (args.d_logits.data == nullptr) return;

    logits[target] = static_cast<float>(logits[target] - total);
    const Vec factor(static_cast<float>(args.scale / total));
    with_type(args.d_logits.dtype, [&]<class T>(T) {
      T* d_logits = row_of<T>(args.d_logits, row);
      for_each_vector(size, [&](int64_t at, int64_t count) {
        store(d_logits + at, load(logits + at, count) * factor, count);
      });
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
