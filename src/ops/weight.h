#pragma once

#include "ops/tensor.h"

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

// How an operation gets a parameter. `value` lies in a leased slot, so it must not be kept.
struct Weight {
  Tensor value;
  bool transposed = false;           // A matrix stored as [in, out].
  GradientSink* gradient = nullptr;  // Null if no gradient is wanted.
  // If present, `value` is in strips, and this is the matrix's [out, in]. For inference on a CPU.
  std::optional<std::array<int64_t, 2>> in_strips;

  int64_t rows() const { return in_strips ? (*in_strips)[0] : value.size(0); }
};

// The parameters of a projection or a norm. The bias may be absent.
struct Affine {
  Weight weight;
  Weight bias;
};

}  // namespace headrace
