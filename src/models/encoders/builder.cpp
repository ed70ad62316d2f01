#include "models/encoders/builder.h"

#include <ATen/ops/constant_pad_nd.h>

#include <cmath>
#include <numeric>

#include "base/sizes.h"
#include "models/blocks/mlp_block.h"
#include "models/blocks/norm_block.h"
#include "models/blocks/splice_block.h"
#include "models/encoders/encoders.h"

namespace headrace {

EncoderBuilder::EncoderBuilder(Encoder encoder, std::string prefix, Model& model)
    : encoder_(std::move(encoder)), prefix_(std::move(prefix)), model_(model) {}

void EncoderBuilder::begin_projector(std::string prefix, int64_t merge) {
  prefix_ = std::move(prefix);
  part_ = Part::kProjector;
  encoder_.geometry.merge = merge;
  encoder_.projector_stage = static_cast<int32_t>(blocks_.size());
}

// Parameters.

ParameterId EncoderBuilder::parameter(const std::string& name, Shape shape, bool transposed) {
  const ParameterId id = model_.add_parameter(prefix_ + name, std::move(shape), transposed);
  model_.parameters[id].part = part_;
  model_.parameters[id].takes_lora = false;
  return id;
}

AffineIds EncoderBuilder::affine(const std::string& name, Shape shape, int64_t bias_size) {
  return {parameter(name + ".weight", std::move(shape)),
          bias_size > 0 ? parameter(name + ".bias", {bias_size}) : kNoParameter};
}

// A projector is small, and is often trained in front of a quantised model.
AffineIds EncoderBuilder::linear(const std::string& name, int64_t out, int64_t in, bool bias) {
  const AffineIds ids = affine(name, {out, in}, bias ? out : 0);
  model_.parameters[ids.weight].takes_lora = true;
  model_.parameters[ids.weight].may_be_quantised = part_ == Part::kEncoder;
  return ids;
}

AffineIds EncoderBuilder::convolution(const std::string& name, Shape shape) {
  const AffineIds ids = affine(name, {shape[0], element_count(shape) / shape[0]}, shape[0]);
  model_.parameters[ids.weight].file_shape = std::move(shape);
  return ids;
}

ParameterId EncoderBuilder::table(const std::string& name, const Shape& shape) {
  const ParameterId id = parameter(name, {element_count(shape) / shape.back(), shape.back()});
  if (shape.size() != 2) model_.parameters[id].file_shape = shape;
  return id;
}

void EncoderBuilder::make_constant(ParameterId id) {
  model_.parameters[id].is_constant = model_.parameters[id].is_frozen = true;
}

ParameterId EncoderBuilder::constant(const std::string& name, const Shape& shape) {
  const ParameterId id = parameter(name, {element_count(shape)});
  if (shape.size() != 1) model_.parameters[id].file_shape = shape;
  make_constant(id);
  return id;
}

// Stages.

std::string EncoderBuilder::stage_name(const std::string& own) const {
  return fmt::format("{} {} {}", name_of(encoder_.modality),
                     part_ == Part::kEncoder ? "encoder" : "projector", own);
}

void EncoderBuilder::add_block(std::unique_ptr<const Block> block, int64_t width) {
  blocks_.push_back(std::move(block));
  encoder_.outputs.push_back(
      {part_ == Part::kEncoder ? encoder_.row_kind() : encoder_.token_kind(), width});
}

void EncoderBuilder::add_input(int64_t mel_bins, bool is_centred) {
  auto input =
      std::make_unique<MediaInput>(MediaInput::Spec{encoder_.geometry, mel_bins, is_centred});
  const int64_t own = input->width();
  add_block(std::move(input), own);
}

void EncoderBuilder::add_stage(AutogradBlock::Spec spec, int64_t width) {
  spec.name = stage_name(spec.name);
  add_block(std::make_unique<AutogradBlock>(
                std::move(spec), encoder_.outputs.back().rows,
                part_ == Part::kEncoder ? encoder_.row_kind() : encoder_.token_kind()),
            width);
}

void EncoderBuilder::add_norm(const std::string& name, float epsilon) {
  add_block(std::make_unique<NormBlock>(stage_name(name), layer_norm(name, width()),
                                        NormForm{epsilon}, width()),
            width());
}

ResidualFrame EncoderBuilder::frame(const EncoderLayers& layers, int64_t layer, bool attends) {
  const std::string own = fmt::format("{}{}.", layers.prefix, layer);
  ResidualFrame frame{
      .name = stage_name(fmt::format("layer {} {}", layer, attends ? "attention" : "mlp")),
      .hidden = width(),
      .form = {layers.epsilon}};
  if (!layers.has_norms_after) {
    frame.norm = layer_norm(own + (attends ? layers.attention_norm : layers.mlp_norm), width());
  }
  if (attends) {
    const int64_t each = 3 * width() / std::ssize(layers.qkv);
    for (const std::string& name : layers.qkv) {
      const bool bias = layers.has_key_bias || frame.in.size() != 1;
      frame.in.push_back({linear(own + name, each, width(), bias), each});
    }
  } else {
    const int64_t projected = layers.inner * inputs_per_output(layers.activation);
    frame.in = {{linear(own + layers.mlp_in, projected, width()), projected}};
  }
  frame.out = linear(own + (attends ? layers.attention_out : layers.mlp_out), width(),
                     attends ? width() : layers.inner);
  if (const char* scale = layers.scales[attends ? 0 : 1]) {
    frame.branch_scale = parameter(own + scale, {width()});
  }
  return frame;
}

void EncoderBuilder::add_layers(const EncoderLayers& layers) {
  const int64_t head_dim = width() / layers.heads;
  const AttentionBlock::Spec attention{{layers.heads, layers.heads, head_dim},
                                       {.head_dim = head_dim, .mask = Mask::kNone}};
  for (int64_t layer = 0; layer < layers.count; ++layer) {
    const std::string own = fmt::format("{}{}.", layers.prefix, layer);
    add_block(std::make_unique<AttentionBlock>(frame(layers, layer, true), attention), width());
    if (layers.has_norms_after) add_norm(own + layers.attention_norm, layers.epsilon);
    add_block(std::make_unique<MlpBlock>(frame(layers, layer, false), layers.activation), width());
    if (layers.has_norms_after) add_norm(own + layers.mlp_norm, layers.epsilon);
  }
}

BypassId EncoderBuilder::finish() {
  const int32_t first = encoder_.first_stage = model_.first_text_stage();
  encoder_.end_stage = first + static_cast<int32_t>(blocks_.size());
  encoder_.projector_stage =
      part_ == Part::kProjector ? first + encoder_.projector_stage : encoder_.end_stage;
  encoder_.features = model_.add_bypass(width(), encoder_.outputs.back().rows);
  model_.blocks.insert(model_.blocks.begin() + first, std::make_move_iterator(blocks_.begin()),
                       std::make_move_iterator(blocks_.end()));
  return model_.encoders.emplace_back(std::move(encoder_)).features;
}

void add_splice(Model& model) {
  if (model.encoders.empty() || model.encoders[0].geometry.merge == 0) return;
  model.blocks.insert(model.blocks.begin() + model.first_text_stage() + 1,
                      std::make_unique<SpliceBlock>(model.encoders, model.hidden));
}

// Configs.

Activation read_gelu(const Config& config, const std::string& key, const std::string& fallback) {
  const std::string name =
      config.has(key) ? config.choice(key, {"gelu", "gelu_pytorch_tanh", "gelu_new"}) : fallback;
  return name == "gelu" ? Activation::kExactGelu : Activation::kGelu;
}

int64_t read_heads(const Config& config, const std::string& key, int64_t fallback, int64_t width) {
  const int64_t heads = config.count(key, fallback);
  if (width % heads != 0 || width / heads > kMaxHeadDim) {
    config.reject(key, fmt::format("Expected to divide the width of {} into heads of at most {}.",
                                   width, kMaxHeadDim));
  }
  return heads;
}

Rope axial_rope(const Config& config, double theta, int64_t width, int64_t axis) {
  const Config own = config.object("rope_parameters");
  own.choice("rope_type", {"axial", "default"});
  theta = own.number("rope_theta", theta);
  if (width % 2 != 0) config.reject("hidden_size", "A head's size must be a multiple of 4.");
  Rope rope;
  for (int64_t pair = 0; pair < width / 2; ++pair) {
    rope.frequencies.push_back(static_cast<float>(
        std::pow(theta, -2 * static_cast<double>(pair) / static_cast<double>(width))));
    rope.axes.push_back(axis);
  }
  return rope;
}

// Arithmetic.

std::vector<int64_t> counted(int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Tensor join_squares(const Tensor& x, const Medium& medium, int64_t side) {
  const int64_t high = medium.grid_height;
  const int64_t wide = medium.grid_width;
  Tensor grid = x.slice(0, medium.rows - high * wide).view({high, wide, -1});
  if (high % side != 0 || wide % side != 0) {
    grid = at::constant_pad_nd(
        grid, {0, 0, 0, round_up(wide, side) - wide, 0, round_up(high, side) - high});
  }
  return grid.view({ceil_div(high, side), side, ceil_div(wide, side), -1})
      .transpose(1, 2)
      .reshape({medium.tokens, -1});
}

Tensor convolve(const Tensor& x, const Affine& taps, int64_t width, int64_t stride,
                std::array<int64_t, 2> padding) {
  const Tensor padded = at::constant_pad_nd(x, {0, 0, padding[0], padding[1]});
  return tape::linear(padded.unfold(0, 3, stride).flatten(1), taps, width);
}

}  // namespace headrace
