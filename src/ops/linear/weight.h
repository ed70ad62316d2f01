#pragma once

#include <vector>

#include "ops/nn/dropout.h"

namespace headrace {

// Where a weight's gradient is summed over the micro-batches of a step, in fp32.
struct GradientSink {
  Tensor sum;
  bool empty = true;  // `sum` is uninitialised, so the first product need not read or clear it.

  // For an operation that overwrites an empty sink: what it must add to its result.
  Tensor take_addend() { return std::exchange(empty, false) ? Tensor() : sum; }
  // For an operation that can only add.
  const Tensor& for_adding() { return std::exchange(empty, false) ? sum.zero_() : sum; }
};

struct Adaptation;

// How an operation gets a parameter. `value` lies in a leased slot, so it must not be kept.
struct Weight {
  Tensor value;
  bool transposed = false;           // A matrix stored as [in, out].
  GradientSink* gradient = nullptr;  // Null if no gradient is wanted.
  // If present, `value` is in panels, and this is the matrix's [out, in]. For inference on a CPU.
  std::optional<std::array<int64_t, 2>> in_panels;
  const std::vector<Adaptation>* adaptations = nullptr;  // No two reach the same token.
  std::optional<Quantisation> quantised;                 // Such a weight is frozen.
  Tensor scales;                                         // For Storage::kRows.

  int64_t rows() const {
    if (quantised) return quantised->rows;
    return in_panels ? (*in_panels)[0] : value.size(0);
  }
};

// `count` rows of a table from `row` on, and where their replacements start.
struct RowRun {
  int64_t row = 0;
  int64_t place = 0;
  int64_t count = 0;
};

// The rows of a call that something applies to.
struct Reach {
  int64_t begin = 0;
  int64_t end = INT64_MAX;

  bool covers(const Tensor& all) const { return begin == 0 && end >= all.size(0); }
  Tensor of(const Tensor& all) const { return covers(all) ? all : all.slice(0, begin, end); }
};

// What an adapter makes of a weight. A backward pass takes only one that reaches every token.
struct Adaptation {
  Reach reach;
  // A matrix gets `scale` times the product of these two added to it.
  Weight up;    // [out, rank]
  Weight down;  // [rank, in]
  float scale = 1;
  Dropout dropout;  // Of the input to `down`.
  // A tile of a table has some of its rows replaced instead.
  Weight replacements;
  std::span<const RowRun> runs;

  bool is_low_rank() const { return down.value.defined(); }
};

inline std::span<const Adaptation> adaptations_of(const Weight& weight) {
  return weight.adaptations != nullptr ? *weight.adaptations : std::span<const Adaptation>();
}

// The parameters of a projection or a norm. The bias may be absent.
struct Affine {
  Weight weight;
  Weight bias;
};

}  // namespace headrace
