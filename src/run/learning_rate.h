#pragma once

#include <cstdint>

namespace headrace {

enum class Decay : uint8_t { kConstant, kLinear, kCosine };

// Transformers' schedules: up from zero over the warm-up, then constant or down towards zero.
struct LearningRate {
  double peak = 0;
  Decay decay = Decay::kConstant;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;

  // `step` counts from 1.
  double at(int64_t step) const;
};

}  // namespace headrace
