#pragma once

#include "train/executor.h"
#include "train/loss.h"
#include "train/micro_batch.h"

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
  // It waits for the device.
  PassRunner(const Model& model, const Layout& layout, const Batch& batch, c10::Device device,
             PassOptions options);

  std::vector<int64_t> micro_batch_tokens() const;
  void perform(const Task& task, const Buffers& buffers);

  // Waits for the device, and brings the results below to the host.
  void fetch_results();
  const Loss& loss() const { return loss_; }
  double gradient_norm() const { return gradient_norm_; }
  // Of each example's labels, with DPO.
  const std::vector<double>& log_probabilities() const { return log_probabilities_; }

 private:
  void run_block(const Task& task, const Buffers& buffers);
  void run_head(const Task& task, const Buffers& buffers);
  Tensor example_sums(const Tensor& sums) const;
  void finish_gradient(ParameterId id, const Buffers& buffers);

  Weights weights_of(const Layout::Visit& visit, const Buffers& buffers, bool with_sinks,
                     int64_t first_token);
  GradientSink& sink_of(ParameterId id, const Buffers& buffers, const Tensor& like);
  // Absent if the task does not use the entry.
  Tensor rows_of(std::optional<EntryId> id, const Buffers& buffers, DType dtype) const;

  const Model& model_;
  const Layout& layout_;
  DType precision_;
  std::vector<MicroBatch> micro_batches_;
  PassOptions options_;
  Tensor references_;
  Tensor scales_;  // Of each example's loss, once all are scored.
  Loss loss_;
  std::map<ParameterId, GradientSink> sinks_;
  // In double: the losses, each parameter's squares, and with DPO each example's log-probability.
  // So no order of tasks changes a sum.
  Tensor sums_;
  double gradient_norm_ = 0;
  std::vector<double> log_probabilities_;
};

}  // namespace headrace
