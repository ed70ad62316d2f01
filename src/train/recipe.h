#pragma once

#include "io/json.h"
#include "train/data/dataset.h"
#include "train/trainer.h"

// A recipe is all that decides a run's result, apart from rounding. A run goes on from a checkpoint
// only under the same one.
namespace headrace {

// Reads all of the model's weights. Throws InputError if one is not finite.
SliceChecksums checksum_weights(const Model& model, const std::function<void(double)>& on_progress);

// Steps in the whole run.
int64_t count_steps(const RunOptions& options, const Dataset& data, int64_t batch_tokens);

// The options that every kind of run has, by their flags.
Json schedule_recipe(const RunOptions& options);

// Without the weights, which take long to read.
Json make_recipe(const RunOptions& options, const Model& model, const Dataset& data,
                 const Dataset& held_out, int64_t batch_tokens);
void add_weights(Json& recipe, const SliceChecksums& checksums);

// Of all in a recipe that decides what the starting model computes.
uint64_t starting_model_key(const Json& recipe);

// A line for each difference, in the user's terms. Parts that `now` lacks are not compared.
std::vector<std::string> recipe_changes(const Json& before, const Json& now);
// The same for the options and the steps alone.
void add_option_changes(const Json& before, const Json& now, std::vector<std::string>& changes);

}  // namespace headrace
