#pragma once

#include "train/executor.h"
#include "train/micro_batch.h"

namespace headrace {

struct Loss {
  double sum = 0;
  int64_t labels = 0;

  double mean() const { return sum / static_cast<double>(labels); }
};

// Carries out the visits of one pass over a batch, and finishes its gradients. It turns leased
// bytes into tensors for the stages. Its sums stay on the device until the pass has ended.
class PassRunner {
 public:
  // With `logits`, the head fills that and computes no loss.
  PassRunner(const Model& model, const Layout& layout, std::vector<MicroBatch> micro_batches,
             bool backward, Tensor logits);

  std::vector<int64_t> micro_batch_tokens() const;
  void perform(const Task& task, const Buffers& buffers);

  // Waits for the device, and brings the two results below to the host.
  void fetch_results();
  const Loss& loss() const { return loss_; }
  double gradient_norm() const { return gradient_norm_; }

 private:
  void run_block(const Task& task, const Buffers& buffers);
  void run_head(const Task& task, const Buffers& buffers);
  void finish_gradient(ParameterId id, const Buffers& buffers);

  Weights weights_of(const Layout::Visit& visit, const Buffers& buffers, bool with_sinks);
  GradientSink& sink_of(ParameterId id, const Buffers& buffers, const Tensor& like);
  // Absent if the task does not use the entry.
  Tensor rows_of(std::optional<EntryId> id, const Buffers& buffers, DType dtype) const;

  const Model& model_;
  const Layout& layout_;
  DType precision_;
  std::vector<MicroBatch> micro_batches_;
  bool backward_;
  Tensor logits_;
  Loss loss_;
  std::map<ParameterId, GradientSink> sinks_;
  // In double: the losses, and then each parameter's squares, so that no order of tasks changes
  // their sum.
  Tensor sums_;
  double gradient_norm_ = 0;
};

}  // namespace headrace
