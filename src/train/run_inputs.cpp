#include "train/run_inputs.h"

#include "ops/open_device.h"

namespace headrace {

RunInputs::RunInputs(TrainingOptions options, Open open)
    : options_(std::move(options)),
      device_(open_device(options_.device)),
      open_(std::move(open)),
      model_(tuned_model(true)) {}

void RunInputs::open_data(std::filesystem::path scratch_folder) {
  scratch_folder_ = std::move(scratch_folder);
  for (std::optional<Dataset>* data : {&train_data_, &eval_data_}) {
    data->emplace(scratch_folder_, model_.vocabulary, options_.needs(),
                  std::min(options_.max_length, model_.max_positions))
        .take_media(model_.encoders, model_.media_refusal);
  }
}

Model RunInputs::tuned_model(bool with_media) const {
  const auto make = [&](bool encoders) {
    Model model = open_(options_, encoders);
    if (!model.head) refuse("a model that embeds texts cannot be trained");
    std::optional<Tuning> tuning = options_.tuning;
    if (!tuning && with_media && !model.encoders.empty()) {
      tuning = usual_tuning(open_(options_, true), options_.lora);
    }
    apply_tuning(model, tuning, options_.lora, options_.hyperparameters.seed);
    // As in TRL: noise would set the model apart from its own reference.
    if (!model.adapters.empty() && options_.needs().references && !options_.lora.dropout) {
      model.adapters[0].dropout = 0;
    }
    return model;
  };
  const Tuning asked = options_.tuning.value_or(Tuning());
  if (with_media || asked.encoder != Treatment::kFrozen || asked.projector != Treatment::kFrozen) {
    return make(true);
  }
  try {
    return make(false);
  } catch (const InputError&) {
    if (!options_.lora.stored) throw;
    return make(true);  // The adapter that is continued may have tensors for them.
  }
}

void RunInputs::adapt_tokens(std::vector<int64_t> tokens) {
  HEADRACE_CHECK(!is_settled_, "the adapter is fixed once the run has started");
  options_.lora.tokens = std::move(tokens);
  model_ = tuned_model(true);
}

void RunInputs::load_media(MediaLoader load, int64_t ram_bytes) {
  options_.load_media = std::move(load);
  options_.decoding_bytes = ram_bytes;
}

void RunInputs::settle_model() {
  if (std::exchange(is_settled_, true) || model_.encoders.empty() ||
      model_.attended_encoder() != nullptr) {
    return;
  }
  if (train_data().has_media()) return;
  // Media that are only scored or shown change nothing about what is trained.
  const bool sees_media =
      eval_data().has_media() || std::ranges::any_of(samples().requests, [](const Request& own) {
        return !own.media.empty();
      });
  if (sees_media && !options_.tuning) {
    options_.tuning =
        Tuning{.llm = options_.lora.is_wanted() ? Treatment::kAdapted : Treatment::kTrained};
  }
  model_ = tuned_model(sees_media);
}

}  // namespace headrace
