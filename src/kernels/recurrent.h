#pragma once

#include "formats/panels.h"
#include "kernels/matrix.h"

// The arguments of scans: loops over a sequence's tokens that carry a state. All values are fp32.
namespace headrace {

// A state is cut into bands of this many columns, which no scan mixes. Each lies row by row, padded
// with zeros. KV caches on disk hold this layout.
inline constexpr int64_t kBandColumns = 32;
// A GPU's thread holds a column of a head's state in its registers.
inline constexpr int kMaxRecurrentDim = 128;
inline constexpr int kTaps = 4;

HEADRACE_ANYWHERE int64_t bands_in(int64_t columns) {
  return (columns + kBandColumns - 1) / kBandColumns;
}

// Consecutive rows of one sequence. `from` and `to` are slots of states, or -1: the run then starts
// from zeros, or keeps nothing.
struct ScanRun {
  int32_t first_row = 0;
  int32_t from = -1;
  int32_t first_stop = 0;
  int32_t end_stop = 0;
};

// The state before `end_row` is stored. A run's last stop is its end.
struct ScanStop {
  int32_t end_row = 0;
  int32_t to = -1;
};

// One layer's recurrent states, with a slot for each.
struct StateSlots {
  float* pool = nullptr;
  int64_t stride = 0;
  int64_t first = 0;  // Of the values of a slot that this scan carries.
};

struct ScanArgs {
  const ScanRun* runs = nullptr;
  int64_t run_count = 0;
  const ScanStop* stops = nullptr;
  StateSlots states;

  HEADRACE_ANYWHERE int64_t end_of(const ScanRun& run) const {
    return stops[run.end_stop - 1].end_row;
  }
  HEADRACE_ANYWHERE float* state_at(int32_t slot, int64_t value) const {
    return states.pool + slot * states.stride + states.first + value;
  }
};

// Its state is the last kTaps - 1 rows of x.
struct ConvolutionArgs {
  ScanArgs scans;
  Matrix x;
  Matrix taps;  // [kTaps, columns], of which the last multiplies a token's own row.
  Matrix out;   // In the backward pass, its gradient.
  Matrix d_x;
  Matrix d_taps;
};

struct RunningSumArgs {
  ScanArgs scans;
  Matrix x, out;
};

// A head's state is [key_dim, value_dim].
struct DeltaArgs {
  ScanArgs scans;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  Matrix q, k;           // [tokens, key heads * key_dim]
  Matrix v;              // [tokens, heads * value_dim]
  Matrix kept, written;  // [tokens, heads]
  Matrix out;            // As v. In the backward pass, its gradient.
  Matrix error, d_v;     // As v.
  Matrix d_q, d_k;       // [tokens, heads * key_dim]

  HEADRACE_ANYWHERE int64_t heads() const { return kept.cols; }
};

}  // namespace headrace
