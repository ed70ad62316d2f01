#include <ATen/ops/cat.h>
#include <ATen/ops/upsample_bicubic2d.h>

#include "models/encoders/encoders.h"

namespace headrace {
namespace {

constexpr int64_t kMaxDinoRows = 1 + 64 * 64;
constexpr int64_t kUsualDinoRows = 1 + 16 * 16;

// The learned positions of a square of that side, for the grid of this medium.
Tensor stretched(const Tensor& positions, int64_t side, const Medium& medium) {
  if (medium.grid_height == side && medium.grid_width == side) return positions;
  const Tensor square =
      positions.slice(0, 1).to(at::kFloat).view({1, side, side, -1}).permute({0, 3, 1, 2});
  const Tensor grid =
      at::upsample_bicubic2d(square, at::IntArrayRef{medium.grid_height, medium.grid_width}, false,
                             std::nullopt, std::nullopt);
  return at::cat({positions.slice(0, 0, 1), grid[0].flatten(1).t().to(positions.scalar_type())});
}

}  // namespace

EncoderBuilder begin_dinov2(const Config& given, const std::string& prefix, Model& model) {
  const Config config =
      given.with_defaults(R"({"hidden_size": 768, "image_size": 224, "patch_size": 14})");
  const int64_t width = config.count("hidden_size", {}, kMaxWidth);
  const int64_t patch =
      config.count("patch_size", {}, config.count("image_size", {}, kMaxImageSide));
  const int64_t side = config.count("image_size") / patch;
  const int64_t places = 1 + side * side;
  const auto epsilon = static_cast<float>(config.number("layer_norm_eps", 1e-6));
  config.integer("num_channels", 3, 3, 3);
  config.require("qkv_bias", true);

  const Geometry geometry{.patch = patch,
                          .multiple = patch,
                          .extra_rows = 1,
                          .max_rows = kMaxDinoRows,
                          .least_rows = kUsualDinoRows};
  EncoderBuilder builder({Modality::kImage, "dinov2", geometry}, prefix, model);
  builder.add_input();
  const AffineIds patches =
      builder.convolution("embeddings.patch_embeddings.projection", {width, 3, patch, patch});
  const ParameterId first = builder.table("embeddings.cls_token", {1, 1, width});
  const ParameterId positions = builder.table("embeddings.position_embeddings", {1, places, width});
  builder.add_stage({"embedding",
                     {patches, {first}, {positions}},
                     {10 * width,
                      width * builder.width(),
                      std::max(width, builder.width()),
                      {},
                      16 * places * width},
                     [=](const EncoderBuilder::Input& in) {
                       const Tensor x = tape::linear(in.x.slice(0, 1), in.weights[patches], width);
                       const Tensor learned =
                           tape::look_up(in.weights[positions], counted(places), x);
                       return at::cat({tape::look_up(in.weights[first], counted(1), x), x})
                           .add(stretched(learned, side, in.medium));
                     }},
                    width);

  const bool is_gated = config.flag("use_swiglu_ffn", false);
  const auto inner =
      static_cast<int64_t>(static_cast<double>(width) * config.number("mlp_ratio", 4));
  if (inner < 2 || inner > kMaxWidth) config.reject("mlp_ratio", "It makes no width that can be.");
  builder.add_layers(
      {.prefix = "encoder.layer.",
       .count = config.count("num_hidden_layers", 12, kMaxLayers),
       .heads = read_heads(config, "num_attention_heads", 12, width),
       .inner = is_gated ? (inner * 2 / 3 + 7) / 8 * 8 : inner,
       .activation = is_gated ? Activation::kSwiGlu : read_gelu(config, "hidden_act", "gelu"),
       .epsilon = epsilon,
       .attention_norm = "norm1",
       .qkv = {"attention.attention.query", "attention.attention.key", "attention.attention.value"},
       .attention_out = "attention.output.dense",
       .mlp_norm = "norm2",
       .mlp_in = is_gated ? "mlp.weights_in" : "mlp.fc1",
       .mlp_out = is_gated ? "mlp.weights_out" : "mlp.fc2",
       .scales = {"layer_scale1.lambda1", "layer_scale2.lambda1"}});
  builder.add_norm("layernorm", epsilon);
  return builder;
}

}  // namespace headrace
