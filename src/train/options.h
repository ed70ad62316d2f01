#pragma once

#include "base/error.h"
#include "models/adapters/tuning.h"
#include "run/options.h"
#include "train/objectives/objective.h"
#include "train/samples.h"

namespace headrace {

// Of a language model. With neither steps nor epochs, it takes one epoch.
struct TrainingOptions : RunOptions {
  ObjectiveOptions objective;
  StateFormat format;
  LoraOptions lora;
  std::optional<Tuning> tuning;  // By default, as the data and the model suggest.
  Ranks ranks;                   // A dry run has ranks, but no team.
  std::optional<int64_t> batch_tokens;
  std::optional<int64_t> micro_batch_tokens;
  int64_t max_length = INT64_MAX;  // That examples were cut to.
  Overflow overflow = Overflow::kAuto;
  SamplePrompts samples;
  MediaLoader load_media;
  int64_t decoding_bytes = 0;  // That it takes.

  Objective::Needs needs() const { return make_objective(objective)->needs(); }
};

}  // namespace headrace
