#pragma once

#include "ops/optimizer.h"
#include "train/executor.h"
#include "train/micro_batch.h"

namespace headrace {

struct Hyperparameters {
  double weight_decay = 0;  // Of matrices only.
  double clip = 0;          // The largest gradient norm. 0 is no limit.
};

struct Loss {
  double sum = 0;
  int64_t labels = 0;

  double mean() const { return sum / static_cast<double>(labels); }
};

struct StepResult {
  Loss loss;
  double gradient_norm = 0;  // Before clipping.
  int64_t tokens = 0;
  bool skipped = false;  // The loss or the gradient was not finite, so nothing changed.
};

// Full fine-tuning of a model under a plan. The model, the plan and the resources must outlive it.
//
// A step leaves its update pending. Whatever next needs the weights applies it, parameter by
// parameter, just ahead of their use. So callers always see updated weights.
//
// For one thread. After a method has thrown, the trainer can only be destroyed.
class Trainer {
 public:
  // Reads the model's weights. Throws InputError if one is not finite.
  Trainer(const Model& model, const Plan& plan, const Resources& resources,
          const Hyperparameters& hyperparameters);

  // The batch must be within the plan's shape, and have a label.
  StepResult step(const Batch& batch, double learning_rate);
  Loss evaluate(const Batch& batch);
  // fp32 [tokens, vocabulary], outside the budget.
  Tensor logits(const std::vector<int32_t>& ids);
  // A copy of the last step's gradient, before clipping. It is gone once its update is applied.
  Tensor pending_gradient(ParameterId id);

  // Writes the weights as safetensors, in the plan's precision.
  void export_weights(const std::filesystem::path& folder);

  Pager::Counters counters() { return executor_.pager().counters(); }
  int64_t workspace_high_water_bytes() { return executor_.workspace().high_water_bytes(); }

 private:
  struct Totals {
    Loss loss;
    double gradient_squares = 0;
    int64_t tokens = 0;
  };

  // With `logits`, the head fills that and computes no loss.
  Totals run_pass(const Batch& batch, bool with_backward, const Tensor& logits = {});
  void settle();

  void load(const Task& task, const Buffers& buffers);
  void update(const Task& task, const Buffers& buffers);
  void forward(const Task& task, const Buffers& buffers, const Context& context);
  double loss(const Task& task, const Buffers& buffers, const Targets& targets, float scale);
  void backward(const Task& task, const Buffers& buffers, const Context& context);
  double finish_gradient(const Task& task, const Buffers& buffers);

  Weights weights_of(int32_t stage, const Buffers& buffers, bool with_sinks);
  Activations activations_of(int32_t stage, const Buffers& buffers, const Context& context) const;
  // Absent if the task does not use the entry.
  Tensor hidden_rows(std::optional<EntryId> id, const Buffers& buffers) const;
  // The task's slice of a parameter's weights or gradient.
  Tensor slice_of(EntryId id, const Task& task, const Buffers& buffers) const;

  const Model& model_;
  const Plan& plan_;
  const Layout& layout_;
  Hyperparameters hyperparameters_;
  Executor executor_;
  std::map<ParameterId, GradientSink> sinks_;
  std::optional<AdamWStep> pending_;
  int64_t updates_ = 0;
};

}  // namespace headrace
