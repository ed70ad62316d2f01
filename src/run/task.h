#pragma once

#include <exception>
#include <filesystem>

#include "device/device.h"
#include "io/disk_times.h"
#include "io/json.h"

namespace headrace {

// What the loop needs to know of a task. None of it changes during a run.
struct TaskFacts {
  Json recipe;       // As run/recipe.h describes it.
  Json plan;         // For plan.json.
  Json summary;      // Its own keys in the summary.
  std::string unit;  // What a step counts, as the metrics name it: "tokens", for example.
  int64_t steps = 0;
  int64_t schedule_steps = steps;     // Of the learning rate. The run may end before it does.
  std::optional<int64_t> eval_every;  // It also evaluates before its first step and after its last.
  std::string held_out;               // A fingerprint of the data that it scores.
  // A loss or a gradient norm under this may jump by any factor, and that means nothing.
  double quiet_below = 0;

  int64_t checkpoint_bytes = 0;  // Of its tensors.
  int64_t side_bytes = 0;        // Of all else in a checkpoint.
  int64_t export_bytes = 0;
  bool export_frees_state = false;  // Nothing can be saved once it has begun.
  double disk_bytes_per_second = 0;
};

struct StepOutcome {
  double loss = 0;
  double gradient_norm = 0;  // Before clipping.
  bool skipped = false;      // One of those was not finite, so nothing changed.
  int64_t items = 0;         // In the task's unit.
  int64_t own_items = 0;     // Those that this rank computed.
  int64_t examples = 0;      // Taken from the data so far, over all epochs.
  Json metrics;              // For the step's line.
  DiskTimes scratch;         // What the step's transfers took.
};

// A state that a task can be put back to, for training in rounds. It shares the task's one save
// with the checkpoints: theirs must be finished before this is called.
class Fallback {
 public:
  virtual ~Fallback() = default;

  // The state may be written behind the next step. finish() waits for that.
  virtual void take() = 0;
  virtual void finish() = 0;
  virtual void restore() = 0;
};

// Something that is trained: it can step, evaluate, save and export. The loop decides when.
//
// For one thread, but for describe_save(). Among ranks, all make the same calls. Those that compute
// tell the Reporter their progress. They may throw Stopped, and then leave the state of the last
// finished step.
class Task {
 public:
  virtual ~Task() = default;

  const TaskFacts& facts() const { return facts_; }
  virtual const Device& device() const = 0;

  // `number` counts from 1. So many `updates` and `examples` came before it.
  virtual StepOutcome step(int64_t number, int64_t updates, int64_t examples,
                           double learning_rate) = 0;
  // `eval_loss` and its other scores, or an empty object if it has no held-out data.
  virtual Json evaluate() = 0;
  // After each evaluation, and after any round that it ends has been kept or undone.
  virtual void show_samples(int64_t /*step*/, bool /*may_stop*/) {}
  // Running totals, of which each line of metrics has the growth. `wait_seconds` is one of them.
  virtual Json totals() = 0;

  // For a run in rounds: what undoes one, and whether one ends after so many examples.
  virtual Fallback* fallback() { return nullptr; }
  virtual bool ends_round(int64_t /*examples*/) const { return false; }

  // Starts to save the state after the last step into a checkpoint's new folder. The tensors may be
  // written behind later steps.
  virtual void begin_save(const std::filesystem::path& folder) = 0;
  // Whether they have all reached their file. Only a process that is alone may ask.
  virtual bool poll_save() { return true; }
  // Waits until they have, and returns what writing them took.
  virtual DiskTimes finish_save() = 0;
  // Then the leader writes all else, on another thread. Returns its keys of the manifest.
  virtual Json describe_save(const std::filesystem::path& folder) const = 0;

  // Writes the model into `folder`, which only the leader has, and adds to the summary. It returns
  // a failure after which it can still save, and throws any other.
  virtual std::exception_ptr export_model(const std::filesystem::path& folder, Json& summary) = 0;

 protected:
  explicit Task(TaskFacts facts) : facts_(std::move(facts)) {}

 private:
  TaskFacts facts_;
};

}  // namespace headrace
