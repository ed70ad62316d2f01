#pragma once

#include "kernels/cpu/elementwise/rows.h"
#include "kernels/scans.h"

// A task takes a band through a run. The band of a head's state is at most 16 KiB, and stays in the
// first level of the cache.
namespace headrace::cpu::HEADRACE_ISA {

struct Band {
  static constexpr int kVectors = kBandColumns / kLanes;

  struct Values {
    Values() = default;
    explicit Values(float value) { std::fill_n(parts, kVectors, Vec(value)); }

    Values operator*(float factor) const {
      Values result;
      for (int i = 0; i < kVectors; ++i) result.parts[i] = parts[i] * Vec(factor);
      return result;
    }

    Vec parts[kVectors];
  };

  static Values multiply_add(const Values& a, const Values& b, const Values& c) {
    Values result;
    for (int i = 0; i < kVectors; ++i) result.parts[i] = fmadd(a.parts[i], b.parts[i], c.parts[i]);
    return result;
  }

  class State {
   public:
    State(int64_t rows, const float* from) : count_(rows) {
      for (int64_t i = 0; i < rows; ++i) {
        rows_[i] = from != nullptr ? whole(from + i * kBandColumns) : Values(0.0F);
      }
    }

    void save(float* to) const { std::memcpy(to, rows_, count_ * sizeof(Values)); }

    // Two sums, as one would wait for each multiply-add before it.
    Values dot(const float* a) const {
      Values even(0.0F);
      Values odd(0.0F);
      for (int64_t i = 0; i + 1 < count_; i += 2) {
        even = multiply_add(rows_[i], Values(a[i]), even);
        odd = multiply_add(rows_[i + 1], Values(a[i + 1]), odd);
      }
      if (count_ % 2 == 1) even = multiply_add(rows_[count_ - 1], Values(a[count_ - 1]), even);
      return multiply_add(even, Values(1.0F), odd);
    }

    // These go vector by vector, as a whole row would be copied through the stack.
    void update(float factor, const float* a, const Values b) {
      for (int64_t i = 0, count = count_; i < count; ++i) {
        const Vec weight(a[i]);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          const Vec old = rows_[i].parts[v];
          rows_[i].parts[v] = fmadd(weight, b.parts[v], factor == 1 ? old : old * Vec(factor));
        }
      }
    }

    Values update_and_dot(float factor, const float* a, const Values b, const float* c) {
      Values sum(0.0F);
      for (int64_t i = 0, count = count_; i < count; ++i) {
        const Vec weight(a[i]);
        const Vec query(c[i]);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          const Vec part = fmadd(weight, b.parts[v], rows_[i].parts[v] * Vec(factor));
          sum.parts[v] = fmadd(part, query, sum.parts[v]);
          rows_[i].parts[v] = part;
        }
      }
      return sum;
    }

   private:
    Values rows_[kMaxRecurrentDim];
    int64_t count_;
  };

  Band(int64_t index, int64_t width)
      : first(index * kBandColumns), count(std::min(kBandColumns, width - first)) {}

  static Values whole(const float* from) {
    Values values;
    for (int i = 0; i < kVectors; ++i) values.parts[i] = Vec::loadu(from + i * kLanes);
    return values;
  }

  static void prefetch(const float* from, int64_t values) { prefetch_row(from, 4 * values); }

  Values load(const float* from) const {
    if (count == kBandColumns) return whole(from);
    float padded[kBandColumns] = {};
    std::memcpy(padded, from, count * sizeof(float));
    return whole(padded);
  }

  void store(float* to, const Values& values) const {
    float padded[kBandColumns];
    float* first_to = count == kBandColumns ? to : padded;
    for (int i = 0; i < kVectors; ++i) values.parts[i].store(first_to + i * kLanes);
    if (count < kBandColumns) std::memcpy(to, padded, count * sizeof(float));
  }

  int64_t first;
  int64_t count;
};

inline void convolve(const ConvolutionArgs& args) {
  const int64_t bands = bands_in(args.x.cols);
  if (args.d_x.data != nullptr) {
    parallel_for(bands,
                 [&](int64_t band) { scans::convolve_backward(args, Band(band, args.x.cols)); });
    return;
  }
  parallel_for(bands * args.scans.run_count, [&](int64_t task) {
    scans::convolve(args, args.scans.runs[task / bands], Band(task % bands, args.x.cols));
  });
}

inline void sum_before(const RunningSumArgs& args) {
  const int64_t bands = bands_in(args.x.cols);
  parallel_for(bands * args.scans.run_count, [&](int64_t task) {
    scans::sum_before(args, args.scans.runs[task / bands], Band(task % bands, args.x.cols));
  });
}

inline void delta_rule(const DeltaArgs& args) {
  // Heads come first, so that each thread's share has some of every run, however long.
  const auto for_each_band = [&](int64_t width, const auto& scan) {
    const int64_t bands = bands_in(width);
    const int64_t runs = args.scans.run_count;
    parallel_for(args.heads() * runs * bands, [&](int64_t task) {
      scan(scans::DeltaHead(args, task / bands / runs), args.scans.runs[task / bands % runs],
           Band(task % bands, width));
    });
  };
  if (args.d_v.data == nullptr) {
    for_each_band(args.value_dim, scans::delta_rule<Band>);
    return;
  }
  for_each_band(args.value_dim, scans::delta_values_backward<Band>);
  for_each_band(args.key_dim, scans::delta_keys_backward<Band>);
}

}  // namespace headrace::cpu::HEADRACE_ISA
