#pragma once

#include <span>

#include "infer/speculate/linear_filter.h"

namespace headrace {

// The seconds that a pass takes for so many rows, as measured. The first few rows are nearly free
// and later ones are not, and where that bends depends on the machine. So it is a line through the
// logarithms at 1, 2, 4 and so on rows, whose level follows the machine's drift.
class PassCosts {
 public:
  // As ServingPlan::pass_seconds.
  explicit PassCosts(std::span<const double> guesses);

  double seconds(int64_t rows) const;
  bool is_measured() const { return is_measured_; }
  // A pass in which not every row has logits says less.
  void add(int64_t rows, double seconds, bool is_typical);

 private:
  using Filter = LinearFilter<10>;

  static Filter::Vector features_of(int64_t rows);
  static Filter prior_from(std::span<const double> guesses);

  Filter filter_;
  bool is_measured_ = false;
};

}  // namespace headrace
