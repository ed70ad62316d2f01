#pragma once

#include "device/kernel_meter.h"
#include "train/checkpoint/checkpointer.h"
#include "train/checkpoint/fallback.h"
#include "train/checkpoint/resume.h"
#include "train/forecast.h"
#include "train/metrics_file.h"
#include "train/parallel/pace.h"

namespace headrace {

// The steps of a run, with their evaluations, metrics, checkpoints and watch, and its export.
//
// No step is taken unless the export's disk space is held, and a checkpoint's is held or in use.
class TrainingLoop {
 public:
  // All of it must outlive the loop.
  struct Parts {
    const RunOptions& options;
    const Scenario& scenario;
    const RunFolder& folder;
    const Dataset& train_data;
    const Dataset& eval_data;
    const SideFiles& side_files;
    const Json& recipe;
    Trainer& trainer;
    Reporter& reporter;
    double start_seconds = 0;
  };

  TrainingLoop(const Parts& parts, Progress progress);

  // To the last step, and until the last checkpoint is written. Throws Stopped if asked to stop.
  void run();
  // Saves the last finished step, or with rounds the last finished round, unless it is saved or
  // nothing is to be. Returns the step that a new run would go on from.
  int64_t save_now();
  // After run(): writes the model and the result, and returns the summary. If that fails, it saves
  // a checkpoint, whatever the options say, and then throws.
  Json export_model();
  // To be called between the trainer's tasks.
  void poll() { checkpointer_.poll(); }

  Json summary() const;

 private:
  const Group& group() const { return parts_.options.team.all; }
  void check_for_stop();
  void take_step();
  void finish_step();
  void watch(const StepResult& result, const Vitals& before);
  void watch_ranks(double busy_seconds, int64_t tokens);
  void add_alarms(const std::vector<Alarm>& alarms);
  Vitals counters_now();
  BatchCursor cursor() const;
  Json score_held_out();
  void judge_round(Fallback& fallback, const Json& scores);
  void begin_save();
  std::string save_instead(std::optional<AtomicFolder>& whole_model);
  void add_device_peak(Json& json) const;

  Parts parts_;
  Progress progress_;
  double earlier_seconds_;
  int64_t saved_step_;
  int64_t steps_;
  LearningRate learning_rate_;
  MetricsFile metrics_;
  int64_t export_bytes_;
  DiskReserve export_reserve_;
  Watch watch_;
  Pace pace_;
  Checkpointer checkpointer_;
  // With rounds: the state and the progress at the start of the present one.
  std::optional<Fallback> fallback_;
  Progress round_start_;
  // The counters at the last line of metrics.
  Vitals at_last_line_;
  Pager::Counters moved_;
  std::map<std::string, double> busy_seconds_;
  std::optional<KernelMeter> kernel_meter_;  // On an NVIDIA card.
};

}  // namespace headrace
