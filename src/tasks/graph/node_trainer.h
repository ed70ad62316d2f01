#pragma once

#include "run/checkpoint.h"
#include "tasks/graph/data/batches.h"

namespace headrace::graph {

// Of some labelled nodes.
struct NodeScore {
  int64_t nodes = 0;
  int64_t right = 0;
  double loss_sum = 0;

  NodeScore& operator+=(const NodeScore& other);
  double loss() const { return loss_sum / static_cast<double>(nodes); }
  // As `loss` and `accuracy`, or nothing if there are no nodes.
  Json to_json(const std::string& prefix) const;
};

struct NodeStep {
  NodeScore score;
  double gradient_norm = 0;
  bool skipped = false;
  double forward_seconds = 0;
  double backward_seconds = 0;
  double update_seconds = 0;
};

// All that training changes: the network and, for nodes without features, their embeddings.
class NodeTrainer {
 public:
  // `inputs` are features or, with `moments`, embeddings. All of it must outlive the trainer.
  NodeTrainer(const GraphOptions& options, Network& network, Table& inputs, Table* moments);

  Table& inputs() const { return inputs_; }
  int64_t disk_read_bytes() const;
  int64_t disk_written_bytes() const;

  // The state before the first step.
  void initialise(c10::Device device);

  // `rows` are the inputs of the batch's nodes, and are overwritten. `step` decides the dropout.
  // One whose loss or gradient is not finite changes nothing.
  NodeStep train(const Batch& batch, const Tensor& rows, int64_t step, AdamWStep update, double l2);
  // Of an epoch of these batches. `on_progress` gets the share that is done, and may throw.
  NodeScore score(Batches& batches, const std::function<void(double)>& on_progress) const;

  // Writes the state into the folder of a checkpoint, and returns what its manifest says of that.
  Json save(const std::filesystem::path& folder) const;
  void restore(const Checkpoint& checkpoint);

 private:
  const GraphOptions& options_;
  Network& network_;
  Table& inputs_;
  Table* moments_;
  bool has_trained_ = false;
};

// Rows of any type and shape as the network takes them.
inline Tensor as_inputs(const Tensor& rows) { return rows.view({rows.size(0), -1}).to(at::kFloat); }

}  // namespace headrace::graph
