#pragma once

#include <functional>
#include <map>

#include "train/learning_rate.h"
#include "train/run_folder.h"
#include "train/trainer.h"

namespace headrace {

// Values are taken as valid. What is absent is chosen by the engine.
struct RunOptions {
  std::filesystem::path model;
  std::filesystem::path out;

  std::string device = "auto";
  std::optional<int> threads;
  std::optional<int64_t> ram_bytes;
  std::optional<int64_t> vram_bytes;
  std::optional<int64_t> disk_bytes;
  std::optional<std::filesystem::path> disk;
  std::optional<std::filesystem::path> trace;
  DType precision = DType::kBF16;
  std::optional<int64_t> micro_batch_tokens;
  Overflow overflow = Overflow::kAuto;

  // The run ends at whichever comes first. With neither, after one epoch.
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  int64_t batch_tokens = 4096;
  std::optional<uint64_t> shuffle_seed;
  double learning_rate = 0;
  Decay decay = Decay::kConstant;
  int64_t warmup_steps = 0;
  Hyperparameters hyperparameters;
  std::optional<int64_t> eval_every;
};

// Gets each event of a run as a JSON object, on the thread that runs it. It may throw to stop the
// run, and is called at least once a task or every tenth of a second, whichever is longer.
using EventHandler = std::function<void(const std::string& json)>;

// One fine-tuning, from a model folder to RUN/model. Construct it, fill its data, and run it once.
class TrainingRun {
 public:
  // Checks the device, the model's files and the folders, but reads no weights yet.
  explicit TrainingRun(RunOptions options);

  Dataset& train_data() { return train_data_; }
  Dataset& eval_data() { return eval_data_; }

  // Plans, loads, trains and exports. `side_files` are written beside the weights, by name.
  // Returns a summary as JSON.
  std::string run(const std::map<std::string, std::string>& side_files,
                  const EventHandler& on_event);

  // The trained model, after run().
  Trainer& trainer();

 private:
  class Reporter;

  Budgets budgets(int64_t baseline_bytes) const;
  int64_t count_steps() const;
  void train(int64_t steps, Reporter& reporter);
  double held_out_loss(Reporter& reporter);
  void export_model(const std::map<std::string, std::string>& side_files);

  RunOptions options_;
  std::unique_ptr<Device> device_;
  Model model_;
  RunFolder folder_;
  Dataset train_data_;
  Dataset eval_data_;
  Plan plan_;
  std::optional<Budget> ram_;
  std::optional<Budget> vram_;
  std::function<void(double)> on_task_;
  std::optional<Trainer> trainer_;
};

}  // namespace headrace
