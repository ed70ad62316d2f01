#pragma once

#include "ops/kernel_choice.h"
#include "train/training_loop.h"

namespace headrace {

// One fine-tuning, from a model folder or RUN's last checkpoint to RUN/model. Construct it, fill
// its data, and run it once.
class TrainingRun {
 public:
  // Checks the device, the model's files and the folders, but reads no weights yet.
  explicit TrainingRun(RunOptions options);

  Dataset& train_data() { return train_data_; }
  Dataset& eval_data() { return eval_data_; }

  // Plans, loads, trains and exports. `side_files` go beside the weights. Returns a summary as
  // JSON; after a stop, that is `stopped` and `saved_step` alone.
  std::string run(const SideFiles& side_files, const EventHandler& on_event);

  // The trained model, after run().
  Trainer& trainer();

 private:
  const Group& group() const { return options_.team.all; }
  void check_ranks_agree() const;
  void check_finished(const Json& before, Reporter& reporter);
  Progress start(Reporter& reporter);
  void load(const Checkpoint* checkpoint, Reporter& reporter);
  void plan(const Checkpoint* checkpoint, Reporter& reporter);
  Json recipe_for(int64_t batch_tokens) const;
  void read_weights(Reporter& reporter);
  Json train_and_export(Progress progress, SideFiles side_files, Reporter& reporter);

  RunOptions options_;
  std::unique_ptr<Device> device_;
  Model model_;
  RunFolder folder_;
  Dataset train_data_;
  Dataset eval_data_;
  double start_seconds_ = 0;
  Json recipe_;
  SliceChecksums source_checksums_;
  Forecast forecast_;
  std::optional<KernelScope> kernels_;
  std::optional<Budget> ram_;
  std::optional<Budget> vram_;
  std::function<bool(double)> on_task_;
  std::optional<Trainer> trainer_;
};

}  // namespace headrace
