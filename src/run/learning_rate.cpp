#include "run/learning_rate.h"

#include <cmath>
#include <numbers>

namespace headrace {

double LearningRate::at(int64_t step) const {
  const int64_t done = step - 1;
  if (done < warmup_steps) {
    return peak * static_cast<double>(done) / static_cast<double>(warmup_steps);
  }
  if (decay == Decay::kConstant) return peak;
  const double progress =
      static_cast<double>(done - warmup_steps) / static_cast<double>(total_steps - warmup_steps);
  return peak *
         (decay == Decay::kLinear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2);
}

}  // namespace headrace
