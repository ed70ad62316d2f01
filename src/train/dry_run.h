#pragma once

#include "train/forecast.h"
#include "train/run_inputs.h"

// What a user can ask without starting a run. Nothing is left on disk but the cached profile.
namespace headrace {

// `headrace plan`. Construct it, fill its data if there is any, and ask.
class DryRun : public RunInputs {
 public:
  // `options.model` is a config.json.
  explicit DryRun(TrainingOptions options);

  // Without data, examples have `example_tokens`, or else a usual length. Returns JSON.
  std::string answer(std::optional<int64_t> example_tokens,
                     const std::optional<std::filesystem::path>& hardware_file, bool sweep,
                     const std::function<void()>& before_probe);
};

// `headrace doctor`, as JSON.
std::string run_doctor(const RunOptions& options);

}  // namespace headrace
