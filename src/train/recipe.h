#pragma once

#include "run/recipe.h"
#include "train/data/dataset.h"
#include "train/trainer.h"

// The recipe of a language model's run.
namespace headrace {

// Reads all of the model's weights. Throws InputError if one is not finite.
SliceChecksums checksum_weights(const Model& model, const std::function<void(double)>& on_progress);

// Steps in the whole run.
int64_t count_steps(const TrainingOptions& options, const Dataset& data, int64_t batch_tokens);

// Without the weights, which take long to read.
Json make_recipe(const TrainingOptions& options, const Model& model, const Dataset& data,
                 const Dataset& held_out, int64_t batch_tokens);
// As `weights`, which depends on the order of the parameters, and `weights_by_name`, which does
// not.
void add_weights(Json& recipe, const Model& model, const SliceChecksums& checksums);

// Of all in a recipe that decides what the starting model computes.
uint64_t starting_model_key(const Json& recipe);

// A line for each difference, in the user's terms. Parts that `now` lacks are not compared.
std::vector<std::string> recipe_changes(const Json& before, const Json& now);
}  // namespace headrace
