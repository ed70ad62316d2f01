#pragma once

#include "ops/optim/optimizer.h"
#include "plan/training/plan.h"
#include "train/pass_runner.h"

namespace headrace {

struct StepResult {
  Loss loss;
  double gradient_norm = 0;  // Before clipping.
  int64_t tokens = 0;
  int64_t own_tokens = 0;  // Those that this rank computed.
  bool skipped = false;    // The loss or the gradient was not finite, so nothing changed.
};

// Where a trainer's state comes from.
struct Origin {
  // Each trained parameter's range of a checkpoint. With none, it starts from the model's weights.
  std::vector<FileRange> records;
  int64_t updates = 0;
  SliceChecksums source_checksums;  // Of those weights, if they were read before.
};

// Trains a model, or its adapter if it has one, under a plan. The model, the plan and the resources
// must outlive it.
//
// A step leaves its update pending. Whatever next needs the weights applies it, parameter by
// parameter, just ahead of their use. So callers always see updated weights. A save is pending in
// the same way, and is written behind that pass.
//
// Among ranks, each makes the same calls with the same batches and ranges. It reads and writes its
// own shards alone, and has zeros for the checksums of the others.
//
// For one thread. Any pass may throw Stopped, and then leaves the state of the last finished step.
// After any other exception the trainer can only be destroyed.
class Trainer {
 public:
  Trainer(const Model& model, const Plan& plan, const Resources& resources,
          const Hyperparameters& hyperparameters, const ObjectiveOptions& objective = {},
          const Origin& origin = {}, MediaLoader load_media = nullptr);

  // The batch must be within the plan's shape, and have a label.
  StepResult step(const Batch& batch, double learning_rate);
  Loss evaluate(const Batch& batch);
  // Of each example's labels. For an objective that has references.
  std::vector<double> log_probabilities(const Batch& batch);
  // Applies the pending update and save at once.
  void settle();
  int64_t updates() const { return updates_; }
  // Puts the trained weights and their state back to what `origin` holds. No save may be under way.
  void restore(const Origin& origin);

  // Saves the state after the last step into these writable ranges, one for each trained parameter.
  // It needs the last save to be written.
  void begin_save(std::span<const FileRange> records);
  // Both give the trained parameters' checksums once all has reached the file, though it is not
  // flushed. The second does what is left at once, and waits.
  std::optional<SliceChecksums> poll_save();
  SliceChecksums finish_save();

  // Writes the trained weights as safetensors, in the plan's precision. Of ranks, the leader does.
  // It is never stopped, as that would mean a checkpoint, which takes longer.
  // It returns a failure to write, after which the trainer can still save.
  std::exception_ptr export_weights(const std::filesystem::path& folder);

  const Objective& objective() const { return *objective_; }
  const Layout& layout() const { return layout_; }
  // Others may use it between calls, after settle().
  ModelRuntime& runtime() { return runtime_; }
  // Time in actions so far, by the part of a step. It is counted only where the host computes.
  const std::map<std::string, double>& busy_seconds() const { return busy_seconds_; }

 private:
  using Body = std::function<void(const Action&, const Buffers&)>;

  PassRunner run_pass(const Batch& batch, const PassOptions& options);
  double mismatched_gain(const Batch& batch);
  void start_from(const Origin& origin, bool may_stop);
  void encode_new_media(std::span<const MicroBatch> micro_batches);
  void divide_activations(std::span<const MicroBatch> micro_batches);
  const char* phase_of(const Action& action, bool with_backward) const;
  void attach_records(std::span<const FileRange> records);
  void collect_weights(ParameterId id, const Buffers& buffers,
                       const std::function<void(int64_t, const Tensor&)>& use) const;
  void discard_gradients();
  size_t run(const Schedule& schedule, const Body& body, bool may_stop = false);
  void run_or_stop(const Schedule& schedule, const Body& body);
  // For the actions whose subject is a slice.
  void perform(const Action& action, const Buffers& buffers);
  void update(const Action& action, const Buffers& buffers, const Tensor& weights) const;

  const Model& model_;
  const Layout& layout_;
  StateFormat format_;
  Hyperparameters hyperparameters_;
  std::unique_ptr<const Objective> objective_;
  Team team_;
  ModelRuntime runtime_;
  MediaSource media_;
  std::vector<EntryId> records_;
  PendingUpdates pending_;
  AdamWStep adamw_;
  int64_t updates_ = 0;
  std::map<std::string, double> busy_seconds_;
};

}  // namespace headrace
