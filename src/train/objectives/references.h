#pragma once

#include "run/reporter.h"
#include "run/run_folder.h"
#include "train/trainer.h"

namespace headrace {

// Log-probabilities under the starting model, of the examples that a run will take. They are
// computed once and kept in its folder, so no second model is ever held, and a run that is stopped
// meanwhile goes on where it was.
class References {
 public:
  // Has the datasets read their examples with references, and any mismatches, from now on.
  // They must outlive it.
  // `training` is at the start of the run's `steps`.
  References(const RunFolder& folder, uint64_t key, Dataset& train_data, Dataset& eval_data,
             BatchCursor training, int64_t steps, int64_t batch_tokens);

  bool are_missing() const { return missing_batches_ > 0; }
  // The trainer holds the starting model.
  void compute(Trainer& trainer, Reporter& reporter) const;

 private:
  void for_each_missing(const std::function<void(Dataset&, std::span<const int64_t>)>& use) const;

  Dataset& train_data_;
  Dataset& eval_data_;
  BatchCursor training_;
  int64_t steps_;
  int64_t batch_tokens_;
  int64_t missing_batches_ = 0;
};

}  // namespace headrace
