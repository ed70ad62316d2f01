#pragma once

#include <set>

#include "runtime/model_runtime.h"
#include "train/data/feature_table.h"
#include "train/data/micro_batch.h"
#include "train/objectives/objective.h"
#include "train/parallel/shard_exchange.h"

namespace headrace {

struct PassOptions {
  const Objective& objective;
  bool backward = false;
  Dropout dropout;  // Of the adapter.
  double mismatched_gain = 0;
};

// Where a pass gets its media from.
struct MediaSource {
  MediaLoader load;
  std::optional<FeatureTable> features;  // If some stage is fed.
};

// Carries out the calls of one pass over a batch, and finishes its gradients. It turns leased
// bytes into tensors for the stages. Its sums stay on the device until the pass has ended.
class PassRunner {
 public:
  // It waits for the device. Every rank is given the whole batch, and gets the results of all of
  // it.
  PassRunner(const ModelRuntime& runtime, const Layout& layout, const Batch& batch,
             const PassOptions& options, const MediaSource& media);

  std::span<const MicroBatch> micro_batches() const { return micro_batches_; }
  void perform(const Action& action, const Buffers& buffers);

  // Waits for the device, and brings the results below to the host.
  void fetch_results();
  Loss loss() const { return options_.objective.loss(scores_); }
  double gradient_norm() const { return gradient_norm_; }
  // Of each example's labels, if the objective has references.
  const std::vector<double>& log_probabilities() const { return log_probabilities_; }

 private:
  // Some rows of a micro-batch, that a block takes at once.
  struct Stretch {
    const Context* context = nullptr;
    Reach input;
    Reach output;
  };

  std::vector<Stretch> stretches_of(const StageCall& call, const MicroBatch& micro_batch) const;
  void feed(const Action& action, const Buffers& buffers) const;
  void run_block(const Action& action, const Buffers& buffers);
  Activations activations_of(const Action& action, const Buffers& buffers,
                             std::vector<Tensor> edges, const Reach& reach) const;
  void run_head(const Action& action, const Buffers& buffers);
  const Coefficients& coefficients();
  Tensor example_sums() const { return sums_.slice(0, 1 + std::ssize(model_.parameters)); }
  void start_reduce(const StageCall& call, const Buffers& buffers);
  void finish_gradient(ParameterId id, const Buffers& buffers);
  void finish_shard(const Action& action, const Buffers& buffers);

  Weights weights_of(const StageCall& call, const Buffers& buffers, bool with_sinks,
                     int64_t first_token);
  GradientSink& sink_of(ParameterId id, const Buffers& buffers);
  // Absent if the action does not use the entry.
  Tensor rows_of(std::optional<EntryId> id, const Buffers& buffers, DType dtype) const;

  const ModelRuntime& runtime_;
  const Model& model_ = runtime_.model();
  const Layout& layout_;
  const Group& group_;
  DType precision_;
  ShardExchange shards_;
  std::vector<MicroBatch> micro_batches_;
  PassOptions options_;
  const MediaSource& media_;
  Tensor references_;
  Scores scores_;
  std::optional<Coefficients> coefficients_;  // From the head's first backward call on.
  std::map<ParameterId, GradientSink> sinks_;
  std::set<ParameterId> holding_;  // Among ranks, those whose entry for the sum is filled.
  // In double: the losses, each parameter's squares, and with references each example's
  // log-probability. So no order of actions changes a sum.
  Tensor sums_;
  double gradient_norm_ = 0;
  std::vector<double> log_probabilities_;
};

}  // namespace headrace
