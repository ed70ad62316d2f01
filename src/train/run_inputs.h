#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "device/device.h"
#include "train/data/dataset.h"

namespace headrace {

// What a run and a dry run are both given: options, a model, and then data.
class RunInputs {
 public:
  Dataset& train_data() { return train_data_.value(); }
  Dataset& eval_data() { return eval_data_.value(); }
  SamplePrompts& samples() { return options_.samples; }
  const std::filesystem::path& scratch_folder() const { return scratch_folder_; }
  // Sets LoraOptions::tokens, which only the data may tell.
  void adapt_tokens(std::vector<int64_t> tokens);
  // For media that were appended with numbers. `ram_bytes` is the most that it takes.
  void load_media(MediaLoader load, int64_t ram_bytes);

 protected:
  using Open = std::function<Model(const TrainingOptions&, bool encoders)>;

  RunInputs(TrainingOptions options, Open open);

  void open_data(std::filesystem::path scratch_folder);
  // Once all data is there. Encoders that nothing needs leave the model.
  void settle_model();

  TrainingOptions options_;
  std::unique_ptr<Device> device_;
  Open open_;
  Model model_;  // With the options' tuning applied.

 private:
  Model tuned_model(bool with_media) const;

  std::filesystem::path scratch_folder_;
  std::optional<Dataset> train_data_;
  std::optional<Dataset> eval_data_;
  bool is_settled_ = false;
};

}  // namespace headrace
