#pragma once

#include <optional>

#include "comm/group.h"
#include "plan/hardware/machine.h"
#include "run/learning_rate.h"

namespace headrace {

struct Hyperparameters {
  double weight_decay = 0;  // Of matrices only.
  double clip = 0;          // The largest gradient norm. 0 is no limit.
  uint64_t seed = 0;        // Of the order of examples, and of all noise.

  // What a gradient of this norm is multiplied by.
  double clipping(double norm) const { return clip > 0 ? std::min(1.0, clip / (norm + 1e-6)) : 1; }
};

// Training in rounds, each of which is undone unless it lowers the held-out loss.
struct Rounds {
  int64_t examples = 200;
  double least_gain = 0;  // The loss must fall by more than this.
};

// What every task takes.
struct RunOptions : MachineOptions {
  std::filesystem::path out;
  Team team;

  // The run ends at whichever comes first. With neither, the task decides.
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  bool shuffle = true;
  double learning_rate = 0;
  Decay decay = Decay::kConstant;
  int64_t warmup_steps = 0;
  Hyperparameters hyperparameters;
  std::optional<int64_t> eval_every;
  std::optional<Rounds> rounds;

  std::optional<int64_t> save_every;  // 0: never.
  std::optional<int64_t> keep_checkpoints;

  bool saves() const { return save_every != 0; }
  int64_t kept_checkpoints() const { return keep_checkpoints.value_or(2); }
  std::optional<uint64_t> shuffle_seed() const {
    return shuffle ? std::optional(hyperparameters.seed) : std::nullopt;
  }
};

}  // namespace headrace
