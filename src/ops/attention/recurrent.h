#pragma once

#include "ops/operation.h"
#include "ops/tensor.h"

// Layers that keep a state of fixed size for a sequence, in place of each token's keys and values.
// All tensors are fp32.
namespace headrace {

struct RecurrentShape {
  int64_t key_heads = 0;
  int64_t heads = 0;  // Consecutive ones share a key head.
  int64_t key_dim = 0;
  int64_t value_dim = 0;

  int64_t key_width() const { return key_heads * key_dim; }
  int64_t value_width() const { return heads * value_dim; }
  int64_t mixed_width() const { return 2 * key_width() + value_width(); }

  // A layer's state is that of the delta rule, and then that of the convolution, in whole bands.
  int64_t band_values() const { return key_dim * kBandColumns; }
  int64_t delta_values() const { return heads * bands_in(value_dim) * band_values(); }
  int64_t state_values() const;
};

// Where a run's state comes from and goes to.
struct StateRoute {
  struct Stop {
    int64_t tokens = 0;  // Of the run, that are in this state.
    int32_t to = -1;
  };

  int32_t from = -1;        // A slot, or -1 at the start of a sequence.
  std::vector<Stop> stops;  // In order. The last is at the run's end.
};

// The runs of a call, laid end to end, with their tables on the device.
class Scans {
 public:
  // Whole sequences that keep no state. `starts` is as for Sequences.
  Scans(std::span<const int64_t> starts, c10::Device device);
  Scans(std::span<const StateRoute> routes, c10::Device device);

  const std::vector<ScanRun>& runs() const { return runs_; }
  int64_t rows() const { return stops_.back().end_row; }
  std::span<const ScanStop> stops_of(const ScanRun& run) const {
    return std::span(stops_).subspan(run.first_stop, run.end_stop - run.first_stop);
  }
  // With the tables on the host, or on the device.
  ScanArgs args(const StateSlots& states, bool on_host) const;

 private:
  void upload(c10::Device device);

  std::vector<ScanRun> runs_;
  std::vector<ScanStop> stops_;
  Tensor on_device_;  // Those two, end to end.
};

// out[t] = the sum of taps[i] * x[t - (kTaps - 1) + i], for each column alone.
void convolve(const Scans& scans, const StateSlots& states, const Tensor& x, const Tensor& taps,
              const Tensor& out);

// Returns the gradient of the taps.
Tensor convolve_backward(const Scans& scans, const Tensor& x, const Tensor& taps,
                         const Tensor& d_out, const Tensor& d_x);

struct DeltaInputs {
  Tensor q, k, v;
  Tensor kept, written;  // [tokens, heads]
};

// The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). For each head and token in turn:
//   S = kept S,  S += written k (v - S^T k)^T,  out = S^T q
void delta_rule(const RecurrentShape& shape, const Scans& scans, const StateSlots& states,
                const DeltaInputs& in, const Tensor& out);

// Fills `d_in`, where the last two are the gradients of their logarithms.
void delta_rule_backward(const RecurrentShape& shape, const Scans& scans, const DeltaInputs& in,
                         const Tensor& d_out, const DeltaInputs& d_in);

// Of the backward pass, which takes more than any other of these.
int64_t delta_workspace_bytes(const RecurrentShape& shape, int64_t tokens, const Method& method);
// Of the others.
int64_t scan_workspace_bytes(const RecurrentShape& shape, int64_t tokens, const Method& method);

}  // namespace headrace
