#pragma once

#include "tasks/graph/data/pipeline.h"
#include "tasks/graph/graph_plan.h"
#include "tasks/graph/node_trainer.h"
#include "train/checkpoint/disk_reserve.h"
#include "train/checkpoint/resume.h"
#include "train/metrics_file.h"
#include "train/watch.h"

namespace headrace::graph {

// The steps of a graph's run, with their evaluations, metrics, checkpoints and watch. What those
// call tokens are a step's labelled nodes.
class GraphLoop {
 public:
  // All of it must outlive the loop.
  struct Parts {
    const Batches::Source& source;
    const GraphPlan& plan;
    const RunFolder& folder;
    const Json& recipe;
    NodeTrainer& trainer;
    Reporter& reporter;
    const Device& device;
    double start_seconds = 0;
  };

  GraphLoop(const Parts& parts, Progress progress);

  // To the last step. Throws Stopped if asked to stop.
  void run();
  // Saves the last finished step, unless it is saved or nothing is to be. Returns the step that a
  // new run would go on from.
  int64_t save_now();
  // After run(), whatever the options say: prediction may take long or fail, and frees what a save
  // needs. Returns the checkpoint if the options do not ask for it, so that it can be removed
  // later.
  std::optional<std::filesystem::path> save_for_prediction();
  int64_t saved_step() const { return saved_step_; }

  Json summary() const;

 private:
  struct Counters {
    double seconds = 0;
    int64_t read_bytes = 0;
    int64_t written_bytes = 0;
  };

  void take_step(Pipeline<Batch>& batches);
  void finish_step();
  void watch(const NodeStep& result, double seconds, double wait_seconds,
             const ProcessUsage& before);
  Json score_held_out();
  void save();
  Counters counters_now() const;

  Parts parts_;
  const GraphOptions& options_;
  Progress progress_;
  double earlier_seconds_;
  int64_t steps_;
  LearningRate learning_rate_;
  Batches training_;
  Batches held_out_;
  MetricsFile metrics_;
  DiskReserve checkpoint_reserve_;
  Watch watch_;
  int64_t saved_step_;
  double saved_at_seconds_;
  double save_seconds_;  // A guess, until one is measured.
  Counters at_last_line_;
};

}  // namespace headrace::graph
