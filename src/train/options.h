#pragma once

#include "base/error.h"
#include "comm/group.h"
#include "models/adapters/peft.h"
#include "plan/hardware/machine.h"
#include "train/learning_rate.h"

namespace headrace {

enum class Objective : uint8_t {
  kLikelihood,
  kPreference,  // DPO. Examples come in pairs, the chosen one first.
};

struct Hyperparameters {
  double weight_decay = 0;  // Of matrices only.
  double clip = 0;          // The largest gradient norm. 0 is no limit.
  uint64_t seed = 0;        // Of the order of examples, and of all noise.
  Objective objective = Objective::kLikelihood;
  double beta = 0.1;  // How strongly DPO ties the model to its reference.

  bool compares() const { return objective == Objective::kPreference; }
};

// Training in rounds, each of which is undone unless it lowers the held-out loss.
struct Rounds {
  int64_t examples = 200;
  double least_gain = 0;  // The loss must fall by more than this.
};

struct RunOptions : MachineOptions {
  std::filesystem::path out;
  StateFormat format;
  LoraOptions lora;
  Ranks ranks;
  Team team;  // A dry run has ranks, but no team.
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
  std::optional<Rounds> rounds;

  std::optional<int64_t> save_every;  // 0: never.
  std::optional<int64_t> keep_checkpoints;

  bool saves() const { return save_every != 0; }
  int64_t kept_checkpoints() const { return keep_checkpoints.value_or(2); }
  std::optional<uint64_t> shuffle_seed() const {
    return shuffle ? std::optional(hyperparameters.seed) : std::nullopt;
  }
};

// The model with the adapter that the options ask for, if any.
inline Model adapted(Model model, const RunOptions& options) {
  if (!options.lora.is_wanted() && model.has_quantised()) {
    refuse(
        "quantised weights cannot be trained\n  Give --lora RANK to train an adapter over them.");
  }
  if (!options.lora.is_wanted()) return model;
  add_trained_adapter(model, options.lora, options.hyperparameters.seed);
  // As in TRL: noise would set the model apart from its own reference.
  if (options.hyperparameters.compares() && !options.lora.dropout) model.adapters[0].dropout = 0;
  return model;
}

}  // namespace headrace
