#pragma once

#include <map>

#include "ops/workspace.h"
#include "tasks/graph/network/interpreter.h"
#include "tasks/graph/network/layers.h"

// Graph layers for a PyTorch program, which owns the parameters and brings edges in any order.
namespace headrace::graph {

// They are sorted once for each form that layers take them in. Thread-safe.
class GuestEdges {
 public:
  // `ends` is [2, edges]: the sources, and then the targets. Both tensors are copied.
  GuestEdges(const Tensor& ends, const std::optional<Tensor>& types, int64_t nodes,
             int64_t targets);

  // Throws IndexError for an edge that is out of range.
  std::shared_ptr<Hop> hop_for(const Layer& layer);

 private:
  c10::Device device_;
  Tensor ends_;
  Tensor types_;
  int64_t nodes_;
  int64_t targets_;
  std::mutex mutex_;
  std::map<std::pair<int64_t, bool>, std::shared_ptr<Hop>> hops_;  // By relations and self-loops.
};

class GuestLayer;

// A forward pass that waits for its backward pass.
class GuestPass {
 public:
  GuestPass(std::shared_ptr<const GuestLayer> layer, Interpreter interpreter)
      : layer_(std::move(layer)), interpreter_(std::move(interpreter)) {}

  // Once only. Returns the gradient of x, which is absent unless wanted, and then the parameters'.
  std::vector<Tensor> backward(const Tensor& d_result, bool wants_input);

 private:
  std::shared_ptr<const GuestLayer> layer_;
  Interpreter interpreter_;
};

class GuestLayer : public std::enable_shared_from_this<GuestLayer> {
 public:
  GuestLayer(LayerShape shape, const Passes& passes);

  const Layer& layer() const { return layer_; }
  // All layers share one, for as long as any lives. malloc would fault its pages in at every step.
  Workspace& workspace() const { return *workspace_; }
  // The program that it runs for these edges.
  std::string describe(GuestEdges& edges) const;

  // Throws InputError unless all are fp32, of the right shapes, and where the edges are.
  std::pair<Tensor, GuestPass> forward(const Tensor& x, GuestEdges& edges,
                                       std::vector<Tensor> parameters, bool trains) const;

 private:
  Layer layer_;
  std::shared_ptr<Workspace> workspace_;
};

}  // namespace headrace::graph
