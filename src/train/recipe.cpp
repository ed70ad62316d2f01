#include "train/recipe.h"

#include "base/checksum.h"
#include "models/adapters/peft_names.h"
#include "models/loading/source_reader.h"
#include "ops/linear/quantised.h"

namespace headrace {
namespace {

// Where the model is from changes nothing, as its weights are compared.
Json without_revision(Json adapter) {
  adapter.erase("revision");
  return adapter;
}

// They count only through the weights and the data, but they tell the user what to undo.
void add_input_changes(const Json& before, const Json& now, std::vector<std::string>& changes) {
  const Json::json_pointer options("/inputs/options");
  if (!before.contains(options) || !now.contains(options)) return;
  compare_keys(before.at(options), now.at(options), "--", changes);
}

}  // namespace

SliceChecksums checksum_weights(const Model& model,
                                const std::function<void(double)>& on_progress) {
  const int64_t slice = slice_values_of(model);
  // Several slices at once where they are small, as each read is waited for.
  int64_t most_bytes = 4 * std::max(slice, int64_t{1} << 21);
  int64_t total = 0;
  for (const Parameter& parameter : model.parameters) {
    most_bytes = std::max(most_bytes, parameter.slice_bytes(slice));
    total += parameter.stored_bytes();
  }
  SourceReader reader(most_bytes);
  SliceChecksums checksums;
  int64_t done = 0;
  for (const Parameter& parameter : model.parameters) {
    std::vector<uint64_t>& own = checksums.emplace_back();
    const int64_t part = parameter.slice_bytes(slice);
    const int64_t span = round_down(most_bytes, part);
    for (int64_t at = 0; at < parameter.stored_bytes() && !parameter.initialise; at += span) {
      const std::span bytes =
          reader.read_bytes(parameter, at, std::min(span, parameter.stored_bytes() - at));
      for (int64_t first = 0; first < std::ssize(bytes); first += part) {
        own.push_back(checksum(&bytes[first], std::min(part, std::ssize(bytes) - first)));
      }
    }
    done += parameter.stored_bytes();
    on_progress(static_cast<double>(done) / static_cast<double>(total));
  }
  return checksums;
}

int64_t count_steps(const TrainingOptions& options, const Dataset& data, int64_t batch_tokens) {
  if (options.steps && !options.epochs) return *options.steps;
  BatchCursor cursor(data, batch_tokens, options);
  int64_t steps = 0;
  for (; cursor.epochs() < options.epochs.value_or(1) && steps != options.steps; ++steps) {
    cursor.advance();
  }
  return steps;
}

Json make_recipe(const TrainingOptions& options, const Model& model, const Dataset& data,
                 const Dataset& held_out, int64_t batch_tokens) {
  Json config = read_json_object(options.model / "config.json");
  for (const char* key : {"transformers_version", "_name_or_path"}) config.erase(key);
  Json recipe = {{"config", config},
                 {"data",
                  {{"examples", data.shape().examples},
                   {"tokens", data.shape().tokens},
                   {"checksum", to_hex(data.fingerprint())}}},
                 {"steps", count_steps(options, data, batch_tokens)},
                 {"options", schedule_recipe(options)}};
  recipe["options"].update({{"batch-tokens", batch_tokens},
                            {"precision", name_of(options.format.precision)},
                            {"optimizer", name_of(options.format.moments)}});
  recipe["options"].update(make_objective(options.objective)->recipe());
  if (model.format != WeightFormat::kPlain) recipe["options"]["weights"] = name_of(model.format);
  if (!model.encoders.empty()) recipe["options"]["tune"] = describe_tuning(model);
  if (options.rounds) {
    recipe["options"].update({{"keep-if-better", true},
                              {"round-examples", options.rounds->examples},
                              {"min-gain", options.rounds->least_gain},
                              {"eval-data", "of checksum " + to_hex(held_out.fingerprint())}});
  }
  for (const Adapter& adapter : model.adapters) {
    recipe["adapter"] = compared_config(adapter);
    if (adapter.dropout == 0) recipe["adapter"]["lora_dropout"] = 0.0;
    recipe["adapter"].erase("base_model_name_or_path");
    if (!options.lora.base_revision.empty()) recipe["adapter"].erase("revision");
  }
  return recipe;
}

void add_weights(Json& recipe, const Model& model, const SliceChecksums& checksums) {
  uint64_t sum = 0;
  uint64_t by_name = 0;
  for (size_t id = 0; const std::vector<uint64_t>& own : checksums) {
    const std::string label = model.parameters[id++].label();
    if (own.empty()) continue;
    sum = checksum(own.data(), std::ssize(own) * 8, sum);
    by_name += checksum(own.data(), std::ssize(own) * 8, checksum(compared_name(label)));
  }
  recipe.update({{"weights", to_hex(sum)}, {"weights_by_name", to_hex(by_name)}});
}

uint64_t starting_model_key(const Json& recipe) {
  const Json& options = recipe.at("options");
  return checksum(to_text({recipe.at("config"), recipe.at("weights"),
                           recipe.value("adapter", Json()), options.at("precision")}) +
                  options.value("weights", ""));
}

std::vector<std::string> recipe_changes(const Json& before, const Json& now) {
  std::vector<std::string> changes;
  compare_keys(before.at("config"), now.at("config"), "In the model's config.json, ", changes);
  if (before.contains("adapter") != now.contains("adapter")) {
    changes.emplace_back(now.contains("adapter")
                             ? "It trained every weight, but now trains an adapter."
                             : "It trained an adapter, but now trains every weight.");
  } else if (now.contains("adapter")) {
    compare_keys(without_revision(before["adapter"]), without_revision(now["adapter"]),
                 "The adapter's ", changes);
  }
  const char* weights = before.contains("weights_by_name") ? "weights_by_name" : "weights";
  if (now.contains(weights) && now[weights] != before.at(weights)) {
    changes.emplace_back("The model's weights are not the ones that the run started from.");
  }
  if (const Json& data = now.at("data"); data != before.at("data")) {
    const auto size = [](const Json& of) {
      return fmt::format("{} examples of {} tokens", shown(of, "examples"), shown(of, "tokens"));
    };
    changes.push_back(fmt::format(
        "The data file, its media, its --system, its --max-length or its chat template has "
        "changed: it gave "
        "{}, but now gives {}.",
        size(before["data"]), size(data) == size(before["data"]) ? "other ones" : size(data)));
  }
  if (!changes.empty()) add_input_changes(before, now, changes);
  add_option_changes(before, now, changes);
  return changes;
}

}  // namespace headrace
