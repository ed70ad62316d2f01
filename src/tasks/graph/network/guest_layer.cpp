#include "tasks/graph/network/guest_layer.h"

#include <fmt/ranges.h>

#include "table/array_file.h"
#include "table/distinct_rows.h"

namespace headrace::graph {
namespace {

std::shared_ptr<Workspace> shared_workspace() {
  static std::mutex mutex;
  static Budget unlimited("RAM", INT64_MAX);
  static std::weak_ptr<Workspace> kept;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Workspace> workspace = kept.lock();
  if (!workspace) kept = workspace = std::make_shared<Workspace>(unlimited);
  return workspace;
}

Tensor own_indices(const Tensor& indices, const char* name, const Shape& shape) {
  if (!c10::isIntegralType(indices.scalar_type(), false) || indices.sizes() != shape) {
    refuse("expected {} as integers of shape {}, got {} {}", name, shape,
           name_of(indices.scalar_type()), indices.sizes().vec());
  }
  return indices.to(c10::kCPU, at::kLong, false, true, at::MemoryFormat::Contiguous);
}

Tensor checked_values(const Tensor& values, const std::string& name, const Shape& shape,
                      c10::Device device) {
  if (values.scalar_type() != at::kFloat || values.sizes() != shape || values.device() != device) {
    refuse("expected {} as float32 {} on {}, got {} {} on {}", name, shape, device.str(),
           name_of(values.scalar_type()), values.sizes().vec(), values.device().str());
  }
  // A dimension of one may have any stride, until it is viewed afresh.
  return values.contiguous().view(-1).view(shape);
}

}  // namespace

GuestEdges::GuestEdges(const Tensor& ends, const std::optional<Tensor>& types, int64_t nodes,
                       int64_t targets)
    : device_(ends.device()),
      ends_(own_indices(ends, "edge_index", {2, ends.numel() / 2})),
      types_(types ? own_indices(*types, "edge_type", {ends.size(1)}) : Tensor()),
      nodes_(nodes),
      targets_(targets) {}

std::shared_ptr<Hop> GuestEdges::hop_for(const Layer& layer) {
  const int64_t relations = layer.shape().relations;
  if (relations > 1 && !types_.defined()) {
    refuse("a layer of {} relations needs edge_type", relations);
  }
  const bool reads_types = types_.defined() && uses_relations(layer.shape().kind);
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Hop>& hop = hops_[{reads_types ? relations : 0, layer.adds_self_loops()}];
  if (hop) return hop;
  LooseEdges edges{nodes_, targets_, relations, indices_in(ends_[0]), indices_in(ends_[1])};
  if (reads_types) edges.types = indices_in(types_);
  return hop = layer.make_hop(sort_edges(edges), device_);
}

GuestLayer::GuestLayer(LayerShape shape, const Passes& passes)
    : layer_(std::move(shape), passes), workspace_(shared_workspace()) {}

std::string GuestLayer::describe(GuestEdges& edges) const {
  return layer_.program_for(edges.hop_for(layer_)->size()).describe();
}

std::pair<Tensor, GuestPass> GuestLayer::forward(const Tensor& x, GuestEdges& edges,
                                                 std::vector<Tensor> parameters,
                                                 bool trains) const {
  const std::shared_ptr<Hop> hop = edges.hop_for(layer_);
  HEADRACE_CHECK(parameters.size() == layer_.parameters().size(), "layer: a parameter is missing");
  for (size_t index = 0; const LayerParameter& declared : layer_.parameters()) {
    parameters[index] =
        checked_values(parameters[index], declared.name, declared.shape, hop->device());
    ++index;
  }
  const Program& program = layer_.program_for(hop->size());
  Interpreter::prepare(program, *hop, trains);
  Interpreter interpreter(program, hop, parameters);
  const Workspace::Scope scope(workspace());
  const Shape shape{hop->size()[Domain::kNodes], layer_.shape().in};
  Tensor y = interpreter.forward(checked_values(x, "x", shape, hop->device()), trains);
  return {std::move(y), GuestPass(shared_from_this(), std::move(interpreter))};
}

std::vector<Tensor> GuestPass::backward(const Tensor& d_result, bool wants_input) {
  const Workspace::Scope scope(layer_->workspace());
  std::vector<Tensor> gradients(1);
  for (const LayerParameter& parameter : layer_->layer().parameters()) {
    gradients.push_back(d_result.new_zeros(parameter.shape));
  }
  const Tensor d =
      checked_values(d_result, "the gradient", d_result.sizes().vec(), d_result.device());
  gradients[0] = interpreter_.backward(d, std::span(gradients).subspan(1), wants_input);
  return gradients;
}

}  // namespace headrace::graph
