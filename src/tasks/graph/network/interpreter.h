#pragma once

#include "tasks/graph/network/ir.h"

namespace headrace::graph {

// One forward pass of a program, and at most one backward pass. All tensors are contiguous fp32 on
// the hop's device. The program must outlive it. One that reads no edges needs no hop.
class Interpreter {
 public:
  // Makes the indices that the passes will ask the hop for, so that another thread can.
  static void prepare(const Program& program, Hop& hop, bool trains);
  // The sum of all that the passes allocate.
  static int64_t most_bytes(const Program& program, const HopSize& size, bool trains,
                            bool runs_references);

  Interpreter(const Program& program, std::shared_ptr<Hop> hop, std::span<const Tensor> parameters);

  // If it `trains`, it keeps what the backward pass reads. That is never the result.
  Tensor forward(const Tensor& x, bool trains);
  // Adds to the gradient of each parameter, and returns that of x if it is wanted.
  Tensor backward(const Tensor& d_result, std::span<const Tensor> d_parameters, bool wants_input);

 private:
  // Where a gradient goes, and whether something is there already.
  struct Sink {
    Tensor rows;
    bool adds = false;
  };

  Tensor compute(Value value);
  Tensor sum(Value value);
  // The value itself if nothing else reads it, and else a copy.
  Tensor to_overwrite(Value value) const;
  StackedItems items_of(const Node& product) const;
  EdgeRows edge_rows(Value value) const;
  EdgeScores scores_of(const Node& sum) const;
  Tensor weights_of(Value sum) const;

  void differentiate(Value value, const Tensor& d);
  void differentiate_sum(Value value, const Tensor& d);
  void differentiate_weights(const Node& node, const Tensor& d);
  Sink sink_of(Value value);
  void pass_on(Value value, const Tensor& d);

  const Program& program_;
  std::shared_ptr<Hop> hop_;
  std::vector<Tensor> parameters_;
  std::vector<int> uses_;
  std::vector<int64_t> row_counts_;
  std::vector<Tensor> values_;
  std::vector<Tensor> softmaxes_;
  std::vector<Tensor> gradients_;
  std::vector<bool> wants_gradient_;
  Tensor like_;  // Empty, but on the device.
};

}  // namespace headrace::graph
