#pragma once

#include "kernels/recurrent.h"

// The scans themselves, for every device. No column of a state depends on another, so each scan is
// written for some neighbouring `Columns`: a band on a CPU, and one column for a GPU's thread.
//
// Columns has `first`, load and store for a row of them, and prefetch. Its Values are such a row,
// and its State is a matrix of them with
//   dot(a)                  the sum of a[i] * row i
//   update(f, a, b)         row i = f * row i + a[i] * b
//   update_and_dot(..., c)  both, in one sweep
//
// Tokens are taken one by one, so a result does not depend on how a sequence is cut into runs.
#ifdef __CUDACC__
#define HEADRACE_SCAN __device__ __forceinline__
#define HEADRACE_UNROLLED _Pragma("unroll")
#else
#define HEADRACE_SCAN [[gnu::flatten]] inline
#define HEADRACE_UNROLLED
#endif

namespace headrace::scans {

inline constexpr int64_t kLeadRows = 6;

HEADRACE_ANYWHERE float* cell(const Matrix& matrix, int64_t row, int64_t col) {
  return static_cast<float*>(matrix.data) + row * matrix.row_stride + col;
}

template <class Columns>
HEADRACE_SCAN void convolve(const ConvolutionArgs& args, const ScanRun& run, const Columns& own) {
  using Values = Columns::Values;
  const auto history = [&](int32_t table, int age) {
    return args.scans.state_at(
        table,
        (own.first / kBandColumns * (kTaps - 1) + age) * kBandColumns + own.first % kBandColumns);
  };
  Values taps[kTaps];
  Values rows[kTaps];
  HEADRACE_UNROLLED
  for (int i = 0; i < kTaps; ++i) {
    taps[i] = own.load(cell(args.taps, i, own.first));
    rows[i] = run.from >= 0 && i < kTaps - 1 ? own.load(history(run.from, i)) : Values(0.0F);
  }
  int64_t row = run.first_row;
  for (int32_t stop = run.first_stop; stop < run.end_stop; ++stop) {
    for (; row < args.scans.stops[stop].end_row; ++row) {
      if (row + kLeadRows < args.x.rows) {
        Columns::prefetch(cell(args.x, row + kLeadRows, own.first), kBandColumns);
        Columns::prefetch(cell(args.out, row + kLeadRows, own.first), kBandColumns);
      }
      rows[kTaps - 1] = own.load(cell(args.x, row, own.first));
      Values sum(0.0F);
      HEADRACE_UNROLLED
      for (int i = 0; i < kTaps; ++i) {
        sum = Columns::multiply_add(taps[i], rows[i], sum);
        if (i < kTaps - 1) rows[i] = rows[i + 1];
      }
      own.store(cell(args.out, row, own.first), sum);
    }
    const int32_t to = args.scans.stops[stop].to;
    HEADRACE_UNROLLED
    for (int i = 0; i < kTaps - 1; ++i) {
      if (to >= 0) own.store(history(to, i), rows[i]);
    }
  }
}

// Of all runs, which start from zeros.
template <class Columns>
HEADRACE_SCAN void convolve_backward(const ConvolutionArgs& args, const Columns& own) {
  using Values = Columns::Values;
  Values taps[kTaps];
  Values d_taps[kTaps];
  HEADRACE_UNROLLED
  for (int i = 0; i < kTaps; ++i) {
    taps[i] = own.load(cell(args.taps, i, own.first));
    d_taps[i] = Values(0.0F);
  }
  for (int64_t index = 0; index < args.scans.run_count; ++index) {
    const ScanRun run = args.scans.runs[index];
    Values d_rows[kTaps];  // Of the results that each tap takes this row into.
    HEADRACE_UNROLLED
    for (Values& d_row : d_rows) d_row = Values(0.0F);
    for (int64_t row = args.scans.end_of(run) - 1; row >= run.first_row; --row) {
      const Values x = own.load(cell(args.x, row, own.first));
      d_rows[kTaps - 1] = own.load(cell(args.out, row, own.first));
      Values sum(0.0F);
      HEADRACE_UNROLLED
      for (int i = 0; i < kTaps; ++i) {
        sum = Columns::multiply_add(taps[i], d_rows[i], sum);
        d_taps[i] = Columns::multiply_add(x, d_rows[i], d_taps[i]);
        if (i < kTaps - 1) d_rows[i] = d_rows[i + 1];
      }
      own.store(cell(args.d_x, row, own.first), sum);
    }
  }
  HEADRACE_UNROLLED
  for (int i = 0; i < kTaps; ++i) own.store(cell(args.d_taps, i, own.first), d_taps[i]);
}

// Each result is the sum of its run's rows before its own.
template <class Columns>
HEADRACE_SCAN void sum_before(const RunningSumArgs& args, const ScanRun& run, const Columns& own) {
  typename Columns::Values sum(0.0F);
  for (int64_t row = run.first_row; row < args.scans.end_of(run); ++row) {
    own.store(cell(args.out, row, own.first), sum);
    sum = Columns::multiply_add(own.load(cell(args.x, row, own.first)), decltype(sum)(1.0F), sum);
  }
}

// One head's parts of a row of each matrix.
struct DeltaHead {
  HEADRACE_ANYWHERE DeltaHead(const DeltaArgs& args, int64_t head)
      : args(args), head(head), key_head(head / (args.heads() * args.key_dim / args.k.cols)) {}

  HEADRACE_ANYWHERE const float* q(int64_t row) const {
    return cell(args.q, row, key_head * args.key_dim);
  }
  HEADRACE_ANYWHERE const float* k(int64_t row) const {
    return cell(args.k, row, key_head * args.key_dim);
  }
  HEADRACE_ANYWHERE float kept(int64_t row) const { return *cell(args.kept, row, head); }
  HEADRACE_ANYWHERE float written(int64_t row) const { return *cell(args.written, row, head); }
  HEADRACE_ANYWHERE float* values(const Matrix& matrix, int64_t row) const {
    return cell(matrix, row, head * args.value_dim);
  }
  HEADRACE_ANYWHERE float* keys(const Matrix& matrix, int64_t row) const {
    return cell(matrix, row, head * args.key_dim);
  }

  // A head's rows are far apart, so no processor fetches the next ones unasked.
  template <class Columns, class... Matrices>
  HEADRACE_SCAN void prefetch(int64_t row, const Matrices&... of_values) const {
    if (row < 0 || row >= args.k.rows) return;
    Columns::prefetch(q(row), args.key_dim);
    Columns::prefetch(k(row), args.key_dim);
    Columns::prefetch(cell(args.kept, row, head), 1);
    Columns::prefetch(cell(args.written, row, head), 1);
    (Columns::prefetch(values(of_values, row), args.value_dim), ...);
  }

  const DeltaArgs& args;
  int64_t head;
  int64_t key_head;
};

// What the state, once it has faded, gets wrong of a token's value.
template <class Columns>
HEADRACE_SCAN Columns::Values error_of(const DeltaHead& at, int64_t row, const Columns& own,
                                       const typename Columns::State& state) {
  return Columns::multiply_add(typename Columns::Values(-at.kept(row)), state.dot(at.k(row)),
                               own.load(at.values(at.args.v, row) + own.first));
}

// `own` are columns of the values.
template <class Columns>
HEADRACE_SCAN void delta_rule(const DeltaHead& at, const ScanRun& run, const Columns& own) {
  const DeltaArgs& args = at.args;
  const int64_t band = at.head * bands_in(args.value_dim) + own.first / kBandColumns;
  const int64_t place = band * args.key_dim * kBandColumns + own.first % kBandColumns;
  typename Columns::State state(args.key_dim,
                                run.from >= 0 ? args.scans.state_at(run.from, place) : nullptr);
  int64_t row = run.first_row;
  for (int32_t stop = run.first_stop; stop < run.end_stop; ++stop) {
    for (; row < args.scans.stops[stop].end_row; ++row) {
      at.prefetch<Columns>(row + 1, args.v, args.out);
      const auto change = error_of(at, row, own, state) * at.written(row);
      own.store(at.values(args.out, row) + own.first,
                state.update_and_dot(at.kept(row), at.k(row), change, at.q(row)));
    }
    const int32_t to = args.scans.stops[stop].to;
    if (to >= 0) state.save(args.scans.state_at(to, place));
  }
}

// The backward pass stores no state. The state's gradient obeys a recurrence of its own, in
// reverse, and each of the two is run once by columns and once by rows.

// The first half fills `error` and `d_v`. `own` are columns of the values.
template <class Columns>
HEADRACE_SCAN void delta_values_backward(const DeltaHead& at, const ScanRun& run,
                                         const Columns& own) {
  const DeltaArgs& args = at.args;
  const int64_t end = args.scans.end_of(run);
  typename Columns::State state(args.key_dim, nullptr);
  for (int64_t row = run.first_row; row < end; ++row) {
    at.prefetch<Columns>(row + 1, args.v, args.error);
    const auto error = error_of(at, row, own, state);
    own.store(at.values(args.error, row) + own.first, error);
    state.update(at.kept(row), at.k(row), error * at.written(row));
  }
  for (int64_t row = end - 1; row >= run.first_row; --row) {
    at.prefetch<Columns>(row - 1, args.out, args.d_v);
    // A factor of zero turns the state into its gradient.
    const auto d_v =
        state.update_and_dot(row + 1 < end ? at.kept(row + 1) : 0, at.q(row),
                             own.load(at.values(args.out, row) + own.first), at.k(row)) *
        at.written(row);
    own.store(at.values(args.d_v, row) + own.first, d_v);
    state.update(1, at.k(row), d_v * -1.0F);
  }
}

// The second fills `d_q` and `d_k`. `own` are columns of the keys, so the state is transposed.
template <class Columns>
HEADRACE_SCAN void delta_keys_backward(const DeltaHead& at, const ScanRun& run,
                                       const Columns& own) {
  using Values = Columns::Values;
  const DeltaArgs& args = at.args;
  const int64_t end = args.scans.end_of(run);
  typename Columns::State state(args.value_dim, nullptr);
  for (int64_t row = run.first_row; row < end; ++row) {
    at.prefetch<Columns>(row + 1, args.out, args.d_v, args.error);
    own.store(at.keys(args.d_k, row) + own.first,
              state.dot(at.values(args.d_v, row)) * -at.kept(row));
    own.store(at.keys(args.d_q, row) + own.first,
              state.update_and_dot(at.kept(row), at.values(args.error, row),
                                   own.load(at.k(row) + own.first) * at.written(row),
                                   at.values(args.out, row)));
  }
  for (int64_t row = end - 1; row >= run.first_row; --row) {
    at.prefetch<Columns>(row - 1, args.out, args.d_v, args.error);
    float* d_k = at.keys(args.d_k, row) + own.first;
    const Values through_error =
        state.update_and_dot(row + 1 < end ? at.kept(row + 1) : 0, at.values(args.out, row),
                             own.load(at.q(row) + own.first), at.values(args.error, row));
    own.store(d_k, Columns::multiply_add(through_error, Values(at.written(row)), own.load(d_k)));
    state.update(1, at.values(args.d_v, row), own.load(at.k(row) + own.first) * -1.0F);
  }
}

}  // namespace headrace::scans
