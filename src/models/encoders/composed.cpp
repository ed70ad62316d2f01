// The encoders that `headrace compose` joins to a language model, and their projectors.

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "models/encoders/encoders.h"

namespace headrace {
namespace {

constexpr int64_t kAudioMerge = 4;
constexpr int64_t kImageMerge = 2;

// [rows, width], where sines and cosines alternate.
Tensor sinusoids(const Tensor& like) {
  const at::TensorOptions options = like.options().dtype(at::kFloat);
  const Tensor rates = at::arange(0, like.size(1), 2, options)
                           .mul_(-std::log(1e4) / static_cast<double>(like.size(1)))
                           .exp_();
  const Tensor angles = at::arange(like.size(0), options).outer(rates);
  return at::stack({angles.sin(), angles.cos()}, 2).flatten(1).to(like.scalar_type());
}

// OSUM's: three convolutions that leave a quarter of the frames, and a small transformer.
void add_audio_projector(const Config& config, EncoderBuilder& builder, int64_t hidden) {
  const int64_t width = builder.width();
  const float epsilon = EncoderLayers().epsilon;
  if (width % 4 != 0 || width / 4 > kMaxHeadDim) {
    config.reject("encoder", "Its width does not make four heads.");
  }
  const std::array convolutions = {builder.convolution("conv1", {width, width, 3}),
                                   builder.convolution("conv2", {width, width, 3}),
                                   builder.convolution("conv3", {width, width, 3})};
  const AffineIds in_linear = builder.linear("in_proj", width, width);
  const AffineIds in_norm = builder.layer_norm("in_norm", width);
  builder.add_stage({"convolutions",
                     {convolutions[0], convolutions[1], convolutions[2], in_linear, in_norm},
                     {18 * width, 6 * width * width, 3 * width},
                     [=](const EncoderBuilder::Input& in) {
                       Tensor x = in.x;
                       for (size_t i = 0; i < convolutions.size(); ++i) {
                         x = convolve(x, in.weights[convolutions[i]], width, i == 0 ? 1 : 2,
                                      {2, 0});
                         x = tape::apply_curve(Curve::kExactGelu, x);
                       }
                       x = tape::norm(tape::linear(x, in.weights[in_linear], width),
                                      in.weights[in_norm], {epsilon});
                       return sinusoids(x).add(x, std::sqrt(width));
                     }},
                    width);
  builder.add_layers({.prefix = "layers.",
                      .count = config.integer("projector_layers", {}, 0, kMaxLayers),
                      .heads = 4,
                      .inner = width * 5 / 2,
                      .activation = Activation::kRelu});
  const AffineIds out_norm = builder.layer_norm("out_norm", width);
  const AffineIds out_linear = builder.linear("out_proj", hidden, width);
  builder.add_stage({"linear",
                     {out_norm, out_linear},
                     {width + hidden, width * hidden, std::max(width, hidden)},
                     [=](const EncoderBuilder::Input& in) {
                       return tape::linear(tape::norm(in.x, in.weights[out_norm], {epsilon}),
                                           in.weights[out_linear], hidden);
                     }},
                    hidden);
}

void add_composed(const Config& config, Modality modality, Model& model) {
  const Config own = config.object("encoder");
  const std::string prefix = composed_prefix(modality);
  if (modality == Modality::kAudio) {
    own.choice("model_type", {"whisper"});
    EncoderBuilder builder = begin_whisper(own, prefix, false, model);
    builder.begin_projector(projector_prefix(modality), kAudioMerge);
    add_audio_projector(config, builder, model.hidden);
    builder.finish();
    return;
  }
  const bool is_dino = own.choice("model_type", {"siglip_vision_model", "dinov2"}) == "dinov2";
  EncoderBuilder builder = (is_dino ? begin_dinov2 : begin_siglip)(own, prefix, model);
  builder.begin_projector(projector_prefix(modality), kImageMerge);
  add_merger(builder, model.hidden, model.hidden);
  builder.finish();
}

}  // namespace

std::string composed_prefix(Modality modality) {
  return fmt::format("{}_encoder.", name_of(modality));
}

std::string projector_prefix(Modality modality) {
  return fmt::format("{}_projector.", name_of(modality));
}

void add_composed_encoders(const Config& config, bool wanted, Model& model) {
  if (!config.has(kComposedKey)) return;
  model.is_composed = true;
  const Config all = config.object(kComposedKey);
  if (all.count("version") > kComposedVersion) {
    all.reject("version", "A later Headrace wrote this model. Upgrade to read it.");
  }
  if (!model.encoders.empty()) config.reject(kComposedKey, "Only a language model takes encoders.");
  for (const Modality modality : {Modality::kImage, Modality::kAudio}) {
    if (!all.has(name_of(modality))) continue;
    if (wanted) {
      add_composed(all.object(name_of(modality)), modality, model);
    } else {
      model.unused_prefixes.insert(model.unused_prefixes.end(),
                                   {composed_prefix(modality), projector_prefix(modality)});
    }
  }
}

}  // namespace headrace
