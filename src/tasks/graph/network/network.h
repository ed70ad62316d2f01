#pragma once

#include "ops/optim/optimizer.h"
#include "tasks/graph/network/interpreter.h"
#include "tasks/graph/network/layers.h"

namespace headrace::graph {

struct NetworkShape {
  LayerShape layer;  // Each of the graph layers, whose input is as wide as its output.
  int64_t layers = 2;
  int64_t features = 0;  // Without any, the input is a trained embedding of the layers' width.
  int64_t classes = 0;
};

// Fills a contiguous fp32 tensor on the host with values within `spread` of `centre`. Each is a
// function of the seed and its index, which counts from `first`.
void fill_uniform(const Tensor& values, double centre, double spread, uint64_t seed, int64_t first);

using Hops = std::vector<std::shared_ptr<Hop>>;

// A linear encoder of the features, graph layers with ReLU between them, and a linear head. All is
// fp32. With the encoder, a pass over the whole graph reads each node's features once, in order.
class Network {
 public:
  explicit Network(const NetworkShape& shape);

  const NetworkShape& shape() const { return shape_; }
  const Layer& layer() const { return layer_; }
  int64_t parameter_count() const;
  // Of the weights, their gradients and their moments.
  int64_t state_bytes() const { return 16 * padded_values_; }
  // All that a step allocates on the device, but for its input. The first size is the first
  // layer's.
  int64_t step_bytes(std::span<const HopSize> sizes, bool runs_references) const;

  // All that follows needs this first.
  void initialise(c10::Device device, uint64_t seed);
  // [3, values]: the weights, and their first and second moments.
  const Tensor& state() const { return state_; }
  // By their names in the saved model.
  std::vector<std::pair<std::string, Tensor>> named_weights() const;

  // The parts, for inference. The encoder leaves an embedding as it is.
  Tensor encode(const Tensor& x) const;
  Tensor apply_layer(int64_t index, const Tensor& x, const std::shared_ptr<Hop>& hop) const;
  Tensor classify(const Tensor& x) const;

  // The logits of the last hop's targets, with dropout before each graph layer. Before the first it
  // also drops whole nodes, so that no label is learned from its own node alone.
  Tensor forward(Tensor x, const Hops& hops, double dropout, uint64_t noise);
  // Sets the gradients, and returns that of an embedding.
  Tensor backward(const Tensor& d_logits);
  const Tensor& gradients() const { return gradients_; }
  // `l2` times each weight of the encoder and the head joins its gradient after clipping, as in
  // torch.optim.Adam. On the layers it would win, as their chains of matrices start with small
  // gradients: HGT's all go to zero.
  void update(const AdamWStep& step, double l2);

 private:
  struct Slice {
    std::string name;
    LayerParameter parameter;
    int64_t offset = 0;
    bool is_penalised;
  };

  // A layer, and which of the slices are its parameters.
  struct Part {
    const Layer* layer = nullptr;
    size_t first = 0;
  };

  Part add_part(const Layer& layer, const std::string& prefix);
  static Tensor view_of(const Tensor& all, const Slice& slice);
  Interpreter interpreter_of(const Part& part, const std::shared_ptr<Hop>& hop) const;
  Tensor backward_through(const Part& part, const Tensor& d, bool wants_input);
  void drop_some(const Tensor& x, int64_t index) const;

  NetworkShape shape_;
  Layer encoder_layer_;
  Layer layer_;
  Layer head_layer_;
  std::vector<Slice> slices_;
  int64_t padded_values_ = 0;
  std::optional<Part> encoder_;
  std::vector<Part> layers_;
  Part head_;
  Tensor state_;
  Tensor gradients_;
  // Between the two passes of a step.
  std::vector<Interpreter> tape_;
  std::vector<Tensor> inputs_;
  double dropout_ = 0;
  uint64_t noise_ = 0;
};

}  // namespace headrace::graph
