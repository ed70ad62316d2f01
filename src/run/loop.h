#pragma once

#include "device/kernel_meter.h"
#include "run/checkpointer.h"
#include "run/metrics_file.h"
#include "run/pace.h"
#include "run/resume.h"

namespace headrace {

// The one training loop: a task's steps, with their evaluations, metrics, checkpoints and watch,
// and its export.
//
// No step is taken unless the export's disk space is held, and a checkpoint's is held or in use.
class Loop {
 public:
  // All of it must outlive the loop.
  struct Parts {
    Task& task;
    const RunOptions& options;
    const RunFolder& folder;
    Reporter& reporter;
    double start_seconds = 0;
  };

  Loop(const Parts& parts, Progress progress);
  ~Loop() { reporter_.between_actions(nullptr); }
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  // To the last step, and until the last checkpoint is written. Throws Stopped if asked to stop.
  void train();
  // After that: writes the model and the result, and returns the summary. If that fails, it leaves
  // a checkpoint, whatever the options say, and then throws.
  Json export_model();
  // Saves the last finished step, or with rounds the last finished round, unless it is saved or
  // nothing is to be. Returns the step that a new run would go on from.
  int64_t save_now();

 private:
  const Group& group() const { return folder_.group(); }
  void evaluate_start();
  void take_step();
  void finish_step();
  void judge_round(const Json& scores);
  void write_line(Json line);
  void check_not_diverged() const;

  Vitals vitals_now();
  void watch(const StepOutcome& outcome, const Vitals& before);
  void watch_ranks(double busy_seconds, int64_t items);
  void add_alarms(const std::vector<Alarm>& alarms);

  void begin_save(bool passing = false);
  bool save_before_export();
  std::string save_instead(std::optional<AtomicFolder>& whole_model);
  Json summary() const;
  Json speed() const;
  Json peaks() const;

  Task& task_;
  const TaskFacts& facts_ = task_.facts();
  const RunOptions& options_;
  const RunFolder& folder_;
  Reporter& reporter_;
  Progress progress_;
  double start_seconds_;  // As if earlier tries had come just before.
  int64_t saved_step_ = progress_.step;
  bool has_state_ = true;
  MetricsFile metrics_{folder_, progress_.step - (progress_.line.is_null() ? 0 : 1), reporter_};
  DiskReserve export_reserve_{folder_, folder_.model()};
  Watch watch_{!task_.device().shares_host_memory()};
  Pace pace_;
  Checkpointer checkpointer_{folder_, options_, task_, reporter_};

  // With rounds: the state and the progress at the start of the present one.
  Fallback* fallback_ = task_.fallback();
  Progress round_start_;

  // At the last line of metrics.
  double line_seconds_ = 0;
  Json totals_;
  std::optional<KernelMeter> kernel_meter_;  // On an NVIDIA card.
};

}  // namespace headrace
