#pragma once

#include "train/forecast.h"

// What a user can ask without starting a run. Nothing is left on disk but the cached profile.
namespace headrace {

// `headrace plan`. Construct it, fill its data if there is any, and ask.
class DryRun {
 public:
  // `options.model` is a config.json.
  explicit DryRun(TrainingOptions options);

  Dataset& train_data() { return train_data_; }
  Dataset& eval_data() { return eval_data_; }
  SamplePrompts& samples() { return options_.samples; }

  // As TrainingRun's.
  void adapt_tokens(std::vector<int64_t> tokens);

  // Without data, examples have `example_tokens`, or else a usual length. Returns JSON.
  std::string answer(std::optional<int64_t> example_tokens,
                     const std::optional<std::filesystem::path>& hardware_file, bool sweep,
                     const std::function<void()>& before_probe);

 private:
  TrainingOptions options_;
  std::unique_ptr<Device> device_;
  Model model_;
  std::filesystem::path scratch_folder_;
  Dataset train_data_;
  Dataset eval_data_;
};

// `headrace doctor`, as JSON.
std::string run_doctor(const RunOptions& options);

}  // namespace headrace
