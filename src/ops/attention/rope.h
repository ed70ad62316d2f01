#pragma once

#include "ops/tensor.h"

namespace headrace {

// A rotation's gradient is the rotation back.
enum class Rotation : uint8_t { kForward, kBackward };

// fp32 [tokens, 2 * frequencies]: the cosines and then the sines of position x frequency, times
// `factor`. Positions may be [tokens, axes], and `axes` then has the one that each frequency takes.
Tensor rope_table(const Tensor& positions, std::span<const float> frequencies, float factor,
                  std::span<const int64_t> axes = {});

// Rotates the first n values of every head of x in place, where the table has n columns. It pairs
// element i with element i + n / 2.
void rope(const Tensor& x, const Tensor& table, int64_t head_dim, Rotation rotation);

}  // namespace headrace
