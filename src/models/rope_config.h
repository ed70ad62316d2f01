#pragma once

#include <vector>

#include "models/config.h"

namespace headrace {

struct Rope {
  std::vector<float> frequencies;  // head_dim / 2 of them. None if the model has no rope.
  float factor = 1;                // Multiplies queries and keys.
  int64_t max_positions = 0;       // The context that the scaling is meant for.
};

// Reads `rope_theta` with `rope_scaling` (Transformers 4), or `rope_parameters` (Transformers 5).
Rope read_rope(const Config& config, int64_t head_dim, int64_t max_positions);

}  // namespace headrace
