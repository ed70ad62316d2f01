// SigLIP, and the projectors that SmolVLM and Gemma 3 put behind it.

#include <cmath>

#include "models/encoders/encoders.h"
#include "models/loading/multimodal.h"

namespace headrace {
namespace {

// A token stands for a whole square of patches.
int64_t checked_merge(const Config& config, const char* key, int64_t merge,
                      EncoderBuilder& builder) {
  Geometry& geometry = builder.encoder().geometry;
  if (merge < 1 || geometry.size / geometry.patch % merge != 0) {
    config.reject(key, "It does not fit the tower's grid of patches.");
  }
  geometry.multiple = geometry.patch * merge;
  return merge;
}

}  // namespace

EncoderBuilder begin_siglip(const Config& config, const std::string& prefix, Model& model) {
  const int64_t width = config.count("hidden_size", 768, kMaxWidth);
  const int64_t size = config.count("image_size", 224, kMaxImageSide);
  const int64_t patch = config.count("patch_size", 16, size);
  const int64_t rows = (size / patch) * (size / patch);
  const auto epsilon = static_cast<float>(config.number("layer_norm_eps", 1e-6));
  config.integer("num_channels", 3, 3, 3);

  EncoderBuilder builder(
      {Modality::kImage, "siglip", {.patch = patch, .size = size, .max_rows = rows}}, prefix,
      model);
  builder.add_input();
  const AffineIds patches =
      builder.convolution("embeddings.patch_embedding", {width, 3, patch, patch});
  const ParameterId positions =
      builder.table("embeddings.position_embedding.weight", {rows, width});
  builder.add_stage({"embedding",
                     {patches, {positions}},
                     {6 * width, width * builder.width(), std::max(width, builder.width())},
                     [=](const EncoderBuilder::Input& in) {
                       const Tensor x = tape::linear(in.x, in.weights[patches], width);
                       return x.add(tape::look_up(in.weights[positions], counted(rows), x));
                     }},
                    width);
  builder.add_layers({.prefix = "encoder.layers.",
                      .count = config.count("num_hidden_layers", 12, kMaxLayers),
                      .heads = read_heads(config, "num_attention_heads", 12, width),
                      .inner = config.count("intermediate_size", 3072, kMaxWidth),
                      .activation = read_gelu(config, "hidden_act", "gelu_pytorch_tanh"),
                      .epsilon = epsilon});
  builder.add_norm("post_layernorm", epsilon);
  return builder;
}

void add_smolvlm_tower(const Config& config, Model& model) {
  const Config tower =
      config.object("vision_config")
          .with_defaults(R"({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32})");
  EncoderBuilder builder = begin_siglip(tower, "model.vision_model.", model);
  const int64_t merge =
      checked_merge(config, "scale_factor", config.count("scale_factor", 2), builder);
  const int64_t width = builder.width();
  const int64_t joined = width * merge * merge;
  const int64_t hidden = model.hidden;
  builder.begin_projector("model.connector.", merge);
  const AffineIds out = builder.linear("modality_projection.proj", hidden, joined, false);
  builder.add_stage({"linear",
                     {out},
                     {width + hidden, width * hidden, std::max(joined, hidden)},
                     [=](const EncoderBuilder::Input& in) {
                       return tape::linear(join_squares(in.x, in.medium, merge), in.weights[out],
                                           hidden);
                     }},
                    hidden);
  builder.finish();
}

void add_gemma3_tower(const Config& config, Model& model) {
  const std::string prefix = "vision_tower.vision_model.";
  model.respellings.emplace_back([prefix](StoredTensors& tensors) {
    respell_start(tensors, {prefix, "model." + prefix, "model.vision_tower.", "vision_tower."},
                  prefix);
    respell_start(tensors, {"model.multi_modal_projector."}, "multi_modal_projector.");
  });
  const Config tower = config.object("vision_config");
  EncoderBuilder builder = begin_siglip(tower, prefix, model);
  const int64_t side = builder.encoder().geometry.size / builder.encoder().geometry.patch;
  const auto tokens = static_cast<int64_t>(std::sqrt(config.count("mm_tokens_per_image", 256)));
  const int64_t merge =
      checked_merge(config, "mm_tokens_per_image", side % tokens == 0 ? side / tokens : 0, builder);
  const int64_t width = builder.width();
  const int64_t hidden = model.hidden;
  const NormForm form{static_cast<float>(tower.number("layer_norm_eps", 1e-6)), 1};
  builder.encoder().is_bidirectional = true;
  builder.begin_projector("multi_modal_projector.", merge);
  const AffineIds norm = builder.rms_norm("mm_soft_emb_norm", width);
  const AffineIds out{builder.parameter("mm_input_projection_weight", {width, hidden}, true)};
  builder.add_stage({"linear",
                     {norm, out},
                     {5 * width + hidden / merge / merge, width * hidden / merge / merge,
                      std::max(width, hidden)},
                     [=](const EncoderBuilder::Input& in) {
                       const Tensor means =
                           join_squares(in.x, in.medium, merge).unflatten(1, {-1, width}).mean(1);
                       return tape::linear(tape::norm(means, in.weights[norm], form),
                                           in.weights[out], hidden);
                     }},
                    hidden);
  builder.finish();
}

}  // namespace headrace
