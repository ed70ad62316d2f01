#pragma once

#include "ops/tensor.h"

namespace headrace {

// A rotation's gradient is the rotation back.
enum class Rotation : uint8_t { kForward, kBackward };

// fp32 [tokens, head_dim]: the cosines and then the sines of position x frequency, times `factor`.
Tensor rope_table(const Tensor& positions, std::span<const float> frequencies, float factor);

// Rotates every head of x in place, pairing element i with element i + head_dim / 2.
void rope(const Tensor& x, const Tensor& table, Rotation rotation);

}  // namespace headrace
