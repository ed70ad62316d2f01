#include "plan/serving/step_costs.h"

#include <cmath>

namespace headrace {

void StepCostFit::add(const StepLoad& load, double seconds) {
  constexpr double kRememberedSeconds = 600;
  const double kept = std::exp(-seconds / kRememberedSeconds);
  const std::array terms{1.0,    load.tokens, load.logit_rows, load.prefill_pairs, load.decode_keys,
                         seconds};
  // Unweighted, a few long steps of prefill would decide what decoding costs.
  const double weight = 1 / std::max(seconds, 1e-6);
  for (size_t row = 0; row < kTerms; ++row) {
    for (size_t col = 0; col <= kTerms; ++col) {
      equations_[row][col] = kept * equations_[row][col] + weight * terms[row] * terms[col];
    }
  }
}

// The best fit has some costs at zero and the others free, and there are few ways to choose those.
StepCosts StepCostFit::costs() const {
  std::array<double, kTerms> best{};
  double best_gain = 0;
  for (unsigned chosen = 1; chosen < 1U << kTerms; ++chosen) {
    const auto is_free = [&](size_t term) { return (chosen >> term & 1U) != 0; };
    Equations rows = equations_;
    bool is_valid = true;
    for (size_t pivot = 0; pivot < kTerms && is_valid; ++pivot) {
      if (!is_free(pivot)) continue;
      // The steps so far may not tell this term from the others.
      is_valid = rows[pivot][pivot] > 1e-9 * equations_[pivot][pivot];
      for (size_t row = 0; row < kTerms && is_valid; ++row) {
        const double factor = row == pivot ? 0 : rows[row][pivot] / rows[pivot][pivot];
        for (size_t col = 0; col <= kTerms; ++col) rows[row][col] -= factor * rows[pivot][col];
      }
    }
    std::array<double, kTerms> costs{};
    double gain = 0;
    for (size_t term = 0; term < kTerms && is_valid; ++term) {
      if (is_free(term)) costs[term] = rows[term][kTerms] / rows[term][term];
      is_valid = costs[term] >= 0;
      gain += costs[term] * equations_[term][kTerms];
    }
    if (!is_valid || gain <= best_gain * (1 + 1e-9)) continue;
    best = costs;
    best_gain = gain;
  }
  return {best[0], best[1], best[2], best[3], best[4]};
}

}  // namespace headrace
