#pragma once

#include <optional>

#include "models/adapters/peft.h"

// Which parts of a model a run changes, and how.
namespace headrace {

// What a run with media does unless it is told. An adapter that is continued goes on as it is.
Tuning usual_tuning(Model model, const LoraOptions& lora);
// As it was applied.
Treatment treatment_of(const Model& model, Part part);
// For each part that the model has, the name of its treatment.
Json describe_tuning(const Model& model);

// Freezes parameters, and adds the adapter that is wanted. Without a `tuning`, the data is text,
// and only the language model changes. Throws InputError for a recipe that does not fit the model.
void apply_tuning(Model& model, const std::optional<Tuning>& tuning, const LoraOptions& lora,
                  uint64_t seed);

}  // namespace headrace
