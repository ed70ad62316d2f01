#pragma once

#include <vector>

#include "models/config.h"

namespace headrace {

struct Rope {
  std::vector<float> frequencies;  // head_dim / 2 of them. None if the model has no rope.
  float factor = 1;                // Multiplies queries and keys.
  int64_t max_positions = 0;       // The context that the scaling is meant for.
};

// A family's settings where the config has none.
struct RopeDefaults {
  double theta = 10000;
  const char* scaling = "{}";  // As JSON.
};

// Reads `rope_theta` with `rope_scaling` (Transformers 4), or `rope_parameters` (Transformers 5).
Rope read_rope(const Config& config, int64_t head_dim, int64_t max_positions,
               const RopeDefaults& defaults);

}  // namespace headrace
