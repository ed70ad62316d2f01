#pragma once

#include "plan/machine.h"
#include "train/learning_rate.h"

namespace headrace {

struct Hyperparameters {
  double weight_decay = 0;  // Of matrices only.
  double clip = 0;          // The largest gradient norm. 0 is no limit.
  uint64_t seed = 0;        // Of the order of examples, and of stochastic rounding.
};

struct RunOptions : MachineOptions {
  std::filesystem::path out;
  StateFormat format;
  std::optional<int64_t> micro_batch_tokens;
  Overflow overflow = Overflow::kAuto;

  // The run ends at whichever comes first. With neither, after one epoch.
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  std::optional<int64_t> batch_tokens;
  bool shuffle = true;
  double learning_rate = 0;
  Decay decay = Decay::kConstant;
  int64_t warmup_steps = 0;
  Hyperparameters hyperparameters;
  std::optional<int64_t> eval_every;

  std::optional<int64_t> save_every;  // 0: never.
  std::optional<int64_t> keep_checkpoints;

  bool saves() const { return save_every != 0; }
  int64_t kept_checkpoints() const { return keep_checkpoints.value_or(2); }
  std::optional<uint64_t> shuffle_seed() const {
    return shuffle ? std::optional(hyperparameters.seed) : std::nullopt;
  }
};

}  // namespace headrace
