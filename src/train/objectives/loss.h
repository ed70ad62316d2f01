#pragma once

#include "io/json.h"
#include "ops/tensor.h"

namespace headrace {

// Sums over some examples. The loss is a mean over labels, or with DPO over pairs.
struct Loss {
  double sum = 0;
  int64_t labels = 0;
  int64_t pairs = 0;
  // A reward is beta times what an example's log-probability has gained on its reference.
  double chosen_rewards = 0;
  double rejected_rewards = 0;
  int64_t wins = 0;  // Pairs whose chosen example has the higher one.

  double mean() const { return sum / static_cast<double>(pairs > 0 ? pairs : labels); }
  Loss& operator+=(const Loss& other);
  // The means, under the names that metrics.jsonl gives them.
  Json to_json(const std::string& prefix) const;
};

// DPO (Rafailov et al., 2023): a pair's loss is -log sigmoid(chosen reward - rejected reward).
// `gains` holds a double for each example: its log-probability, less its reference.

// `gains` is on the host.
Loss preference_loss(const Tensor& gains, double beta, int64_t labels);

// In fp32, by what each example's cross-entropy is multiplied to give the gradient of the mean
// loss.
Tensor preference_scales(const Tensor& gains, double beta);

}  // namespace headrace
