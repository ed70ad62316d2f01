#include "models/adapters/tuning.h"

#include "base/error.h"

namespace headrace {
namespace {

bool has_part(const Model& model, Part part) {
  return std::ranges::count(model.parameters, part, &Parameter::part) > 0;
}

// --weights is for what is frozen.
void train_parts(Model& model, const Tuning& tuning) {
  for (Parameter& parameter : model.parameters) {
    parameter.is_frozen = parameter.is_constant || tuning.of(parameter.part) != Treatment::kTrained;
    if (!parameter.is_quantised()) continue;
    const bool is_text = parameter.part == Part::kLanguageModel;
    if (!parameter.is_frozen && (is_text || parameter.is_stored_quantised)) {
      refuse(
          "quantised weights cannot be trained\n  Give --lora RANK to train an adapter over them.");
    }
    if (!parameter.is_frozen) parameter.format = WeightFormat::kPlain;
  }
}

}  // namespace

Tuning usual_tuning(Model model, const LoraOptions& lora) {
  if (lora.stored) {
    add_stored_adapter(model, *lora.stored);
    const Treatment projector = treatment_of(model, Part::kProjector);
    return {treatment_of(model, Part::kEncoder),
            model.is_composed && projector == Treatment::kFrozen ? Treatment::kTrained : projector,
            treatment_of(model, Part::kLanguageModel)};
  }
  const Treatment changed = lora.is_wanted() ? Treatment::kAdapted : Treatment::kTrained;
  if (model.attended_encoder() != nullptr) return {.encoder = changed, .llm = changed};
  const bool trains_projector = model.is_composed || !lora.is_wanted();
  const bool changes_llm = !model.is_composed || lora.is_wanted();
  return {.projector = trains_projector ? Treatment::kTrained : Treatment::kFrozen,
          .llm = changes_llm ? changed : Treatment::kFrozen};
}

Treatment treatment_of(const Model& model, Part part) {
  const auto changes = [part](const Parameter& own) { return own.part == part && !own.is_frozen; };
  if (std::ranges::none_of(model.parameters, changes)) return Treatment::kFrozen;
  for (const Adapter& adapter : model.adapters) {
    for (const auto& [id, change] : adapter.changes) {
      if (model.parameters[id].part == part && change.whole == kNoParameter) {
        return Treatment::kAdapted;
      }
    }
  }
  return Treatment::kTrained;
}

Json describe_tuning(const Model& model) {
  constexpr std::array kNames = {"frozen", "adapted", "trained"};
  Json json;
  for (const Part part : kParts) {
    if (has_part(model, part)) {
      json[name_of(part)] = kNames[static_cast<size_t>(treatment_of(model, part))];
    }
  }
  return json;
}

void apply_tuning(Model& model, const std::optional<Tuning>& tuning, const LoraOptions& lora,
                  uint64_t seed) {
  const Tuning own =
      tuning.value_or(Tuning{.llm = lora.is_wanted() ? Treatment::kAdapted : Treatment::kTrained});
  for (const Part part : kParts) {
    if (own.of(part) != Treatment::kFrozen && !has_part(model, part)) {
      refuse("--tune: this model has no {}{}", name_of(part),
             model.media_refusal.empty() ? "" : ": " + model.media_refusal);
    }
    if (own.of(part) == Treatment::kAdapted && !lora.is_wanted()) {
      refuse("--tune: to adapt the {}, give --lora RANK", name_of(part));
    }
  }
  if (lora.is_wanted()) {
    if (own.llm == Treatment::kTrained) {
      refuse("--tune: beside an adapter, the llm cannot be trained in full");
    }
    add_trained_adapter(model, lora, seed, own);
  } else {
    train_parts(model, own);
  }
  if (model.trained_ids().empty()) refuse("--tune leaves nothing to train");
}

}  // namespace headrace
