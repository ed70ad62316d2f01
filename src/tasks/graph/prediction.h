#pragma once

#include "run/reporter.h"
#include "tasks/graph/graph_plan.h"

namespace headrace::graph {

// Classifies every node from all of its neighbours, with no sampling. It goes layer by layer, so
// that each node is computed once in each, from a table of the layer before.
class Prediction {
 public:
  // All of it must outlive the prediction.
  struct Parts {
    const Batches::Source& source;
    const Network& network;
    const GraphPlan& plan;
    const RunFolder& folder;
    Reporter& reporter;
  };

  explicit Prediction(const Parts& parts);

  // Writes the folder's predictions and embeddings, and returns the loss and the accuracy of each
  // split. It frees `inputs` once they are read. Throws Stopped if asked to stop.
  Json write(std::unique_ptr<Table> inputs);

 private:
  // Gets the rows of the nodes from `first` on.
  using Take = std::function<void(int64_t first, const Tensor& rows)>;

  // Layer -1 is the encoder.
  void sweep(int64_t layer, Table& inputs, const Take& take);
  std::unique_ptr<Table> sweep_into_table(int64_t layer, std::unique_ptr<Table> inputs);
  std::vector<int64_t> chunk_starts(int64_t layer) const;

  Parts parts_;
  ChunkLimits limits_;
};

}  // namespace headrace::graph
