#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace headrace {

// What is checked as one, and on a GPU falls back to its reference as one.
enum class Operation : uint8_t {
  kLinear,
  kAttention,
  kFewRows,
  kQuantised,
  kGrouped,  // FP8, AWQ and GPTQ.
  kPagedAttention,
  kNorm,
  kRope,
  kSwiGlu,  // Every curve with a factor.
  kGelu,    // Every curve without one.
  kRecurrent,
  kExperts,  // Moving rows, the clamped SwiGLU and sinks.
  kRowCopy,
  kStackedProduct,
  kTraversal,
  kDropout,
  kCrossEntropy,
  kRoundGradient,
  kAdamW,  // And the two after it, in the order of Moments.
  kAdamWBf16,
  kAdamW8Bit,
};

inline constexpr size_t kOperationCount = static_cast<size_t>(Operation::kAdamW8Bit) + 1;

// What decides the temporaries of an operation, beside its sizes.
struct Method {
  DType precision = DType::kBF16;
  bool on_gpu = false;
  bool references = false;   // Some operation has no tuned kernel there.
  int64_t adapter_rank = 0;  // The largest, or 0 without an adapter.
  bool widens = false;       // Some product first makes a plain copy of its quantised weight.

  // The references widen their arguments, and hold several results between them.
  int64_t reference_bytes(int64_t values) const { return references ? values * 4 * 6 : 0; }
};

}  // namespace headrace
