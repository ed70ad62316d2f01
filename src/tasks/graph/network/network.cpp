#include "tasks/graph/network/network.h"

#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/zeros.h>

#include "base/random.h"
#include "base/sizes.h"
#include "ops/nn/dropout.h"

namespace headrace::graph {

void fill_uniform(const Tensor& values, double centre, double spread, uint64_t seed,
                  int64_t first) {
  for (float& value : std::span(values.data_ptr<float>(), values.numel())) {
    const double share = static_cast<double>(random_bits(seed, first++) >> 11) * 0x1p-52 - 1;
    value = static_cast<float>(centre + spread * share);
  }
}

Network::Network(const NetworkShape& shape)
    : shape_(shape),
      encoder_layer_({"linear", std::max<int64_t>(shape.features, 1), shape.layer.in}),
      layer_(shape.layer),
      head_layer_({"linear", shape.layer.out, shape.classes}) {
  if (shape.features > 0) encoder_ = add_part(encoder_layer_, "encoder.");
  for (int64_t index = 0; index < shape.layers; ++index) {
    layers_.push_back(add_part(layer_, fmt::format("layers.{}.", index)));
  }
  head_ = add_part(head_layer_, "head.");
}

Network::Part Network::add_part(const Layer& layer, const std::string& prefix) {
  constexpr int64_t kAlignedValues = 64;
  const Part part{&layer, slices_.size()};
  for (const LayerParameter& parameter : layer.parameters()) {
    slices_.push_back({prefix + parameter.name, parameter, padded_values_, &layer != &layer_});
    padded_values_ += round_up(element_count(parameter.shape), kAlignedValues);
  }
  return part;
}

int64_t Network::parameter_count() const {
  int64_t count = 0;
  for (const Slice& slice : slices_) count += element_count(slice.parameter.shape);
  return count;
}

int64_t Network::step_bytes(std::span<const HopSize> sizes, bool runs_references) const {
  const auto bytes_of = [&](const Program& program, const HopSize& size) {
    return Interpreter::most_bytes(program, size, true, runs_references);
  };
  const int64_t labelled = sizes.back()[Domain::kTargets];
  int64_t bytes =
      bytes_of(head_layer_.programs()[0], {{labelled}}) + 16 * labelled * shape_.classes;
  if (encoder_) bytes += bytes_of(encoder_layer_.programs()[0], sizes[0]);
  for (const HopSize& size : sizes) {
    int64_t most = 0;
    for (const Program& program : layer_.programs()) {
      most = std::max(most, bytes_of(program, size));
    }
    // The input's gradient, and what the references of dropout make.
    bytes += most + (runs_references ? 48 : 4) * size[Domain::kNodes] * shape_.layer.in;
  }
  return bytes + (runs_references ? 16 * padded_values_ : 0);
}

Tensor Network::view_of(const Tensor& all, const Slice& slice) {
  return all.narrow(0, slice.offset, element_count(slice.parameter.shape));
}

void Network::initialise(c10::Device device, uint64_t seed) {
  const Tensor state = at::zeros({3, padded_values_}, at::kFloat);
  for (const Slice& slice : slices_) {
    fill_uniform(view_of(state[0], slice), slice.parameter.centre, slice.parameter.spread, seed,
                 slice.offset);
  }
  state_ = state.to(device);
  gradients_ = state_.new_zeros({padded_values_});
}

std::vector<std::pair<std::string, Tensor>> Network::named_weights() const {
  std::vector<std::pair<std::string, Tensor>> named;
  named.reserve(slices_.size());
  for (const Slice& slice : slices_) {
    named.emplace_back(slice.name, view_of(state_[0], slice).view(slice.parameter.shape));
  }
  return named;
}

Interpreter Network::interpreter_of(const Part& part, const std::shared_ptr<Hop>& hop) const {
  std::vector<Tensor> weights(part.layer->parameters().size());
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] = view_of(state_[0], slices_[part.first + i]);
  }
  return {hop ? part.layer->program_for(hop->size()) : part.layer->programs()[0], hop, weights};
}

Tensor Network::encode(const Tensor& x) const {
  return encoder_ ? interpreter_of(*encoder_, nullptr).forward(x, false) : x;
}

Tensor Network::apply_layer(int64_t index, const Tensor& x, const std::shared_ptr<Hop>& hop) const {
  const Tensor y = interpreter_of(layers_[index], hop).forward(x, false);
  return index + 1 < shape_.layers ? y.relu_() : y;
}

Tensor Network::classify(const Tensor& x) const {
  return interpreter_of(head_, nullptr).forward(x, false);
}

void Network::drop_some(const Tensor& x, int64_t index) const {
  if (dropout_ == 0) return;
  const auto rate = static_cast<float>(dropout_);
  const double gain = 1 / (1 - dropout_);
  drop({rate, random_bits(noise_, index)}, x, x);
  if (index > 0) {
    x.mul_(gain);
    return;
  }
  const Tensor of_nodes = x.new_full({1, x.size(0)}, gain * gain);
  drop({rate, random_bits(noise_, shape_.layers)}, of_nodes, of_nodes);
  x.mul_(of_nodes.t());
}

Tensor Network::forward(Tensor x, const Hops& hops, double dropout, uint64_t noise) {
  dropout_ = dropout;
  noise_ = noise;
  const auto run = [&](const Part& part, const std::shared_ptr<Hop>& hop) {
    x = tape_.emplace_back(interpreter_of(part, hop)).forward(x, true);
  };
  if (encoder_) run(*encoder_, nullptr);
  for (int64_t index = 0; index < shape_.layers; ++index) {
    drop_some(index > 0 ? x.relu_() : x, index);
    inputs_.push_back(x);
    run(layers_[index], hops[index]);
  }
  run(head_, nullptr);
  return x;
}

Tensor Network::backward_through(const Part& part, const Tensor& d, bool wants_input) {
  std::vector<Tensor> sinks(part.layer->parameters().size());
  for (size_t i = 0; i < sinks.size(); ++i) sinks[i] = view_of(gradients_, slices_[part.first + i]);
  Tensor d_x = tape_.back().backward(d, sinks, wants_input);
  tape_.pop_back();
  return d_x;
}

Tensor Network::backward(const Tensor& d_logits) {
  gradients_.zero_();
  Tensor d = backward_through(head_, d_logits, true);
  for (int64_t index = shape_.layers - 1; index >= 0; --index) {
    d = backward_through(layers_[index], d, true);
    drop_some(d, index);
    if (index > 0) at::threshold_backward_out(d, d, inputs_.back(), 0);
    inputs_.pop_back();
  }
  return encoder_ ? backward_through(*encoder_, d, false) : d;
}

void Network::update(const AdamWStep& step, double l2) {
  for (const Slice& slice : slices_) {
    AdamWStep own = step;
    if (slice.parameter.spread == 0) {
      own.weight_decay = 0;
    } else if (slice.is_penalised && l2 > 0) {
      view_of(gradients_, slice).add_(view_of(state_[0], slice), l2 / step.gradient_scale);
    }
    adamw(own, view_of(gradients_, slice), view_of(state_[0], slice),
          {.first_moment = view_of(state_[1], slice), .second_moment = view_of(state_[2], slice)});
  }
}

}  // namespace headrace::graph
