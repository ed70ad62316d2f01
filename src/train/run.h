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

  // Before run(): sets LoraOptions::tokens, which only the data may tell.
  void adapt_tokens(std::vector<int64_t> tokens);

  // Plans, loads, trains and exports. `side_files` go beside the weights, and `inputs`, which says
  // what the data and the model were made from, into the recipe. Returns a summary as JSON; after a
  // stop, that is `stopped` and `saved_step` alone.
  std::string run(const SideFiles& side_files, const EventHandler& on_event,
                  Json inputs = Json::object());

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
  void copy_unused_tensors();
  Json train_and_export(Progress progress, SideFiles side_files, Reporter& reporter);

  RunOptions options_;
  std::unique_ptr<Device> device_;
  Model model_;
  RunFolder folder_;
  Dataset train_data_;
  Dataset eval_data_;
  double start_seconds_ = 0;
  Json inputs_;
  Json recipe_;
  std::optional<AtomicFolder> unused_copy_;
  SliceChecksums source_checksums_;
  Forecast forecast_;
  std::optional<KernelScope> kernels_;
  std::optional<Budget> ram_;
  std::optional<Budget> vram_;
  std::function<bool(double)> on_task_;
  std::optional<Trainer> trainer_;
};

}  // namespace headrace
