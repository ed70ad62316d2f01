#pragma once

#include <array>

#include "io/json.h"

// What a step of inference takes, as a linear function of what is in it. A router and the
// simulator of a cluster know no more of an engine than this.
namespace headrace {

struct StepLoad {
  double tokens = 0;
  double logit_rows = 0;
  double prefill_pairs = 0;  // Of a query and a key, in runs of several tokens.
  double decode_keys = 0;    // That single tokens attend to. Each is read for one query alone.

  // So many tokens of a sequence, which follow `earlier` ones.
  void add_run(double earlier, double count) {
    tokens += count;
    (count > 1 ? prefill_pairs : decode_keys) += count * (earlier + (count + 1) / 2);
  }
};

struct StepCosts {
  double step_seconds = 0;
  double token_seconds = 0;
  double logit_row_seconds = 0;
  double prefill_pair_seconds = 0;
  double decode_key_seconds = 0;

  double seconds(const StepLoad& load, double steps = 1) const {
    return steps * step_seconds + load.tokens * token_seconds +
           load.logit_rows * logit_row_seconds + load.prefill_pairs * prefill_pair_seconds +
           load.decode_keys * decode_key_seconds;
  }
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StepCosts, step_seconds, token_seconds, logit_row_seconds,
                                   prefill_pair_seconds, decode_key_seconds)

// Fits those costs to measured steps, by least squares with no cost under zero. It follows about
// the last ten minutes of work.
class StepCostFit {
 public:
  void add(const StepLoad& load, double seconds);
  // All are zero until a step has been added.
  StepCosts costs() const;

 private:
  static constexpr size_t kTerms = 5;
  // The normal equations, with their right side last.
  using Equations = std::array<std::array<double, kTerms + 1>, kTerms>;

  Equations equations_{};
};

}  // namespace headrace
