#pragma once

#include <vector>

#include "io/json.h"
#include "models/core/config.h"

namespace headrace {

struct Rope {
  std::vector<float> frequencies;  // One for each pair that turns, from the start of a head.
  float factor = 1;                // Multiplies those values of queries and keys.
  int64_t max_positions = 0;       // The context that the scaling is meant for.
  Json settings;                   // Those that the above come from, for the GGUF export.
  std::vector<int64_t> axes;  // Where positions are on a grid: the one that each frequency takes.

  bool operator==(const Rope& other) const {
    return frequencies == other.frequencies && factor == other.factor &&
           max_positions == other.max_positions && axes == other.axes;
  }
};

// A family's settings where the config has none.
struct RopeDefaults {
  double theta = 10000;
  const char* scaling = "{}";   // As JSON.
  std::optional<double> share;  // Of a head that turns, if the family has partial_rotary_factor.
};

// Reads `rope_theta` with `rope_scaling` (Transformers 4), or `rope_parameters` (Transformers 5).
Rope read_rope(const Config& config, int64_t head_dim, int64_t max_positions,
               const RopeDefaults& defaults);

// For a family whose full and sliding layers differ: that part of `rope_parameters`.
Config rope_of_layer_type(const Config& config, bool full);

// From one object of such settings.
Rope make_rope(const Config& config, const Config& scaling, int64_t head_dim, int64_t max_positions,
               const RopeDefaults& defaults);

}  // namespace headrace
