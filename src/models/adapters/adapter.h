#pragma once

#include "models/core/stage.h"

namespace headrace {

// Changes to some weights of a frozen model. Stages know nothing of it: it is applied to the
// handles that they are given.
struct Adapter {
  struct Change {
    // Of a projection.
    ParameterId down = kNoParameter;
    ParameterId up = kNoParameter;
    float scale = 1;
    // Of a tile. All tiles of a table share the replacements.
    ParameterId replacements = kNoParameter;
    std::vector<RowRun> runs;
    ParameterId whole = kNoParameter;  // Takes the place of a parameter of an encoder or projector.
  };

  std::map<ParameterId, Change> changes;  // By the weight that they change.
  ParameterId first_parameter = 0;
  int64_t rank = 0;    // The largest.
  float dropout = 0;   // In training.
  std::string config;  // Its adapter_config.json.

  // To those of `ids` that it changes. `weights` holds them, and the adapter's parameters for them.
  void apply(std::span<const ParameterId> ids, Weights& weights, const Reach& reach,
             const Dropout& noise = {}) const;
  // All that decides its effect, but for its parameters' values.
  std::string describe() const;
};

}  // namespace headrace
