#include "models/encoders/encoders.h"
#include "ops/nn/log_mel.h"

namespace headrace {

EncoderBuilder begin_whisper(const Config& config, const std::string& prefix, bool padded,
                             Model& model) {
  const int64_t width = config.count("d_model", 384, kMaxWidth);
  const int64_t bins = config.count("num_mel_bins", 80, kMaxLayers);
  const int64_t rows = config.count("max_source_positions", 1500, kMaxWidth);
  const int64_t samples = 2 * kFrameSamples;

  const Geometry geometry{.patch = samples, .size = padded ? rows * samples : 0, .max_rows = rows};
  EncoderBuilder builder({Modality::kAudio, "whisper", geometry}, prefix, model);
  builder.add_input(bins);
  const AffineIds first = builder.convolution("conv1", {width, bins, 3});
  const AffineIds second = builder.convolution("conv2", {width, width, 3});
  const ParameterId positions = builder.table("embed_positions.weight", {rows, width});
  builder.make_constant(positions);
  builder.add_stage(
      {"convolutions",
       {first, second, {positions}},
       {8 * bins + 14 * width, 3 * width * (2 * bins + width), 3 * std::max(width, bins)},
       [=](const EncoderBuilder::Input& in) {
         Tensor x = convolve(in.x.view({-1, bins}), in.weights[first], width, 1, {1, 1});
         x = tape::apply_curve(Curve::kExactGelu, x);
         x = tape::apply_curve(Curve::kExactGelu,
                               convolve(x, in.weights[second], width, 2, {1, 1}));
         return x.add(tape::look_up(in.weights[positions], counted(x.size(0)), x));
       }},
      width);
  builder.add_layers({.prefix = "layers.",
                      .count = config.count("encoder_layers", 4, kMaxLayers),
                      .heads = read_heads(config, "encoder_attention_heads", 6, width),
                      .inner = config.count("encoder_ffn_dim", 1536, kMaxWidth),
                      .activation = read_gelu(config, "activation_function", "gelu"),
                      .attention_norm = "self_attn_layer_norm",
                      .mlp_norm = "final_layer_norm",
                      .mlp_in = "fc1",
                      .mlp_out = "fc2",
                      .has_key_bias = false});
  builder.add_norm("layer_norm", EncoderLayers().epsilon);
  return builder;
}

}  // namespace headrace
