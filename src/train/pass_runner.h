#pragma once

#include <set>

#include "train/executor.h"
#include "train/objectives/loss.h"
#include "train/parallel/shard_exchange.h"

namespace headrace {

struct PassOptions {
  bool backward = false;
  std::optional<double> beta;  // With it, the loss is DPO's.
  Dropout dropout;             // Of the adapter.
  Tensor logits;               // If present, the head fills this and computes no loss.
};

// Carries out the visits of one pass over a batch, and finishes its gradients. It turns leased
// bytes into tensors for the stages. Its sums stay on the device until the pass has ended.
class PassRunner {
 public:
  // It waits for the device. Every rank is given the whole batch, and gets the results of all of
  // it.
  PassRunner(const Model& model, const Layout& layout, const Team& team, const Batch& batch,
             c10::Device device, PassOptions options);

  std::span<const MicroBatch> micro_batches() const { return micro_batches_; }
  void perform(const Task& task, const Buffers& buffers);

  // Waits for the device, and brings the results below to the host.
  void fetch_results();
  const Loss& loss() const { return loss_; }
  double gradient_norm() const { return gradient_norm_; }
  // Of each example's labels, with DPO.
  const std::vector<double>& log_probabilities() const { return log_probabilities_; }

 private:
  void run_block(const Task& task, const Buffers& buffers);
  void run_experts(const Task& task, const Buffers& buffers);
  // Calls use(weights, a function that picks the chunk's rows) for each chunk of so many rows.
  template <class Use>
  void for_each_chunk(const Task& task, const Buffers& buffers, int64_t tokens, const Use& use);
  void run_head(const Task& task, const Buffers& buffers);
  Tensor example_sums(const Tensor& sums) const;
  void start_reduce(const Layout::Visit& visit, const Buffers& buffers);
  void finish_gradient(ParameterId id, const Buffers& buffers);
  void finish_shard(const Task& task, const Buffers& buffers);

  Weights weights_of(const Layout::Visit& visit, const Buffers& buffers, bool with_sinks,
                     int64_t first_token);
  GradientSink& sink_of(ParameterId id, const Buffers& buffers);
  // Absent if the task does not use the entry.
  Tensor rows_of(std::optional<EntryId> id, const Buffers& buffers, DType dtype) const;

  const Model& model_;
  const Layout& layout_;
  const Group& group_;
  DType precision_;
  ShardExchange shards_;
  std::vector<MicroBatch> micro_batches_;
  PassOptions options_;
  Tensor references_;
  Tensor scales_;  // Of each example's loss, once all are scored.
  Loss loss_;
  std::map<ParameterId, GradientSink> sinks_;
  std::set<ParameterId> holding_;  // Among ranks, those whose entry for the sum is filled.
  // In double: the losses, each parameter's squares, and with DPO each example's log-probability.
  // So no order of tasks changes a sum.
  Tensor sums_;
  double gradient_norm_ = 0;
  std::vector<double> log_probabilities_;
};

}  // namespace headrace
