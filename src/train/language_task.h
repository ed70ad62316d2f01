#pragma once

#include "run/reporter.h"
#include "run/run_folder.h"
#include "train/fallback.h"
#include "train/forecast.h"
#include "train/records.h"

namespace headrace {

// A language model's training, as the loop drives it.
class LanguageTask final : public Task {
 public:
  // All of it must outlive the task.
  struct Parts {
    const TrainingOptions& options;
    const Model& model;
    const Forecast& forecast;
    const Json& recipe;
    const RunFolder& folder;
    const Dataset& train_data;
    const Dataset& eval_data;
    const SideFiles& side_files;
    Trainer& trainer;
    Reporter& reporter;
  };

  explicit LanguageTask(const Parts& parts);

  const Device& device() const override { return trainer_.runtime().device(); }
  StepOutcome step(int64_t number, int64_t updates, int64_t examples,
                   double learning_rate) override;
  Json evaluate() override;
  void show_samples(int64_t step, bool may_stop) override;
  Json totals() override;

  Fallback* fallback() override { return fallback_ ? &*fallback_ : nullptr; }
  bool ends_round(int64_t examples) const override {
    return cursor_at(examples).is_between_rounds();
  }

  void begin_save(const std::filesystem::path& folder) override;
  bool poll_save() override;
  DiskTimes finish_save() override;
  Json describe_save(const std::filesystem::path& folder) const override;
  std::exception_ptr export_model(const std::filesystem::path& folder, Json& summary) override;

 private:
  const Group& group() const { return parts_.folder.group(); }
  int64_t batch_tokens() const { return parts_.forecast.scenario.job.batch_tokens; }
  BatchCursor cursor_at(int64_t examples) const {
    return {parts_.train_data, batch_tokens(), parts_.options, examples};
  }

  Parts parts_;
  Trainer& trainer_ = parts_.trainer;
  Json arithmetic_;
  mutable Json frozen_;  // From the first checkpoint on.  // What decides the rounding.
  std::optional<TrainerFallback> fallback_;
  double sample_seconds_ = 0;

  // Of the last save.
  std::shared_ptr<const File> tensors_;
  std::optional<SliceChecksums> checksums_;
};

}  // namespace headrace
