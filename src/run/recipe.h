#pragma once

#include <string>
#include <vector>

#include "run/checkpoint.h"
#include "run/options.h"
#include "run/run_folder.h"

// A recipe is all that decides a run's result, apart from rounding. It has `options`, by their
// flags, `steps`, and whatever else its task adds. A run goes on only under the same one.
namespace headrace {

// The options that every task has.
Json schedule_recipe(const RunOptions& options);

// A value of a recipe, as a message quotes it.
std::string shown(const Json& object, const std::string& key);

// These add a line for each difference, in the user's terms: among the keys of two objects, and in
// the options and the steps of two recipes.
void compare_keys(const Json& before, const Json& now, const std::string& prefix,
                  std::vector<std::string>& changes);
void add_option_changes(const Json& before, const Json& now, std::vector<std::string>& changes);

// Throws InputError, listing the changes, if there are any. They are since that checkpoint or,
// without one, since the folder's model was finished.
void refuse_changes(std::vector<std::string> changes, const RunFolder& folder,
                    const Checkpoint* checkpoint);

}  // namespace headrace
