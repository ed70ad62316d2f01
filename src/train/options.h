#pragma once

#include "base/error.h"
#include "models/adapters/peft.h"
#include "run/options.h"
#include "train/objectives/objective.h"
#include "train/samples.h"

namespace headrace {

// Of a language model. With neither steps nor epochs, it takes one epoch.
struct TrainingOptions : RunOptions {
  ObjectiveOptions objective;
  StateFormat format;
  LoraOptions lora;
  Ranks ranks;  // A dry run has ranks, but no team.
  std::optional<int64_t> batch_tokens;
  std::optional<int64_t> micro_batch_tokens;
  int64_t max_length = INT64_MAX;  // That examples were cut to.
  Overflow overflow = Overflow::kAuto;
  SamplePrompts samples;

  Objective::Needs needs() const { return make_objective(objective)->needs(); }
};

// The model with the adapter that the options ask for, if any.
inline Model adapted(Model model, const TrainingOptions& options) {
  if (!options.lora.is_wanted() && model.has_quantised()) {
    refuse(
        "quantised weights cannot be trained\n  Give --lora RANK to train an adapter over them.");
  }
  if (!options.lora.is_wanted()) return model;
  add_trained_adapter(model, options.lora, options.hyperparameters.seed);
  // As in TRL: noise would set the model apart from its own reference.
  if (options.needs().references && !options.lora.dropout) model.adapters[0].dropout = 0;
  return model;
}

}  // namespace headrace
