#include "models/blocks/mlp_block.h"
#include "models/blocks/recurrent_block.h"
#include "models/families/expert_layers.h"
#include "models/families/families.h"

namespace headrace {
namespace {

constexpr const char* kQwen35Defaults = R"({"vocab_size": 248320, "head_dim": 256,
    "max_position_embeddings": 32768, "num_attention_heads": 16, "num_key_value_heads": 4})";

RecurrentShape read_recurrent_shape(const Config& config) {
  const RecurrentShape shape{config.count("linear_num_key_heads", 16, kMaxLayers),
                             config.count("linear_num_value_heads", 32, kMaxLayers),
                             config.count("linear_key_head_dim", 128, kMaxRecurrentDim),
                             config.count("linear_value_head_dim", 128, kMaxRecurrentDim)};
  if (shape.heads % shape.key_heads != 0) {
    config.reject("linear_num_key_heads", "Expected a divisor of linear_num_value_heads.");
  }
  return shape;
}

// A value or so for each head is small, and its errors would scale a whole result.
Projection project_exactly(const char* name, int64_t out, Decoder& decoder, Model& model) {
  const Projection projection = decoder.project(name, out, model.hidden);
  model.parameters[projection.ids.weight].may_be_quantised = false;
  return projection;
}

void add_linear_attention(const Config& config, Decoder& decoder, Model& model) {
  const RecurrentShape shape = read_recurrent_shape(config);
  ResidualFrame frame = decoder.frame("linear attention", decoder.norm("input_layernorm"));
  frame.in = {decoder.project("linear_attn.in_proj_qkv", shape.mixed_width(), model.hidden),
              decoder.project("linear_attn.in_proj_z", shape.value_width(), model.hidden),
              project_exactly("linear_attn.in_proj_b", shape.heads, decoder, model),
              project_exactly("linear_attn.in_proj_a", shape.heads, decoder, model)};
  frame.out = decoder.project("linear_attn.out_proj", model.hidden, shape.value_width()).ids;
  const std::string prefix = decoder.prefix() + "linear_attn.";
  const int64_t taps = config.count("linear_conv_kernel_dim", 4, kTaps);
  decoder.add<RecurrentBlock>(
      frame,
      RecurrentBlock::Spec{
          shape, model.add_parameter(prefix + "conv1d.weight", {shape.mixed_width(), 1, taps}),
          model.add_parameter(prefix + "dt_bias", {shape.heads}),
          model.add_parameter(prefix + "A_log", {shape.heads}),
          decoder.norm("linear_attn.norm", shape.value_dim)});
}

void build_qwen3_5_text(const Config& config, std::optional<RouterShape> router, Model& model) {
  Decoder decoder(config, model, {static_cast<float>(config.number("rms_norm_eps", 1e-6)), 1});
  const int64_t inner = router ? config.count("shared_expert_intermediate_size", 512, kMaxWidth)
                               : config.count("intermediate_size", {}, kMaxWidth);
  const CacheShape heads = decoder.heads(config);
  const bool bias = config.flag("attention_bias", false);
  const std::vector<bool> full =
      full_layers(config, "linear_attention", config.count("full_attention_interval", 4));
  config.choice("hidden_act", {"silu", "swish"});
  config.require("attn_output_gate", true);
  // For text, the three positions of its multimodal rope are one.
  model.add_rope(read_rope(config, heads.head_dim, decoder.max_positions(), {.share = 0.25}));
  model.unused_prefixes = {"mtp."};

  decoder.add<EmbeddingBlock>(decoder.embedding(inner));
  for (int64_t layer = 0; layer < decoder.layers(); ++layer) {
    decoder.enter(layer);
    if (full[layer]) {
      AttentionBlock::Spec attention{.heads = heads, .shape = {heads.head_dim}, .is_gated = true};
      const ResidualFrame frame = decoder.attention(attention, {bias, bias});
      decoder.add_head_norms(attention);
      decoder.add<AttentionBlock>(frame, attention);
    } else {
      add_linear_attention(config, decoder, model);
    }
    const AffineIds norm = decoder.norm("post_attention_layernorm");
    if (!router) {
      decoder.add<MlpBlock>(decoder.mlp("mlp", norm, inner), Activation::kSwiGlu);
      continue;
    }
    SharedMlp shared{.frame = decoder.mlp("mlp.shared_expert", norm, inner), .is_gated = true};
    shared.frame.in.push_back(project_exactly("mlp.shared_expert_gate", 1, decoder, model));
    ExpertBlock::Spec spec = decoder.experts(norm);
    spec.shape = *router;
    spec.shared = std::move(shared);
    model.blocks.push_back(make_swiglu_experts(
        std::move(spec), decoder.prefix(), {"mlp", "gate_proj", "up_proj", "down_proj"},
        config.count("moe_intermediate_size", 512, kMaxWidth), model));
  }
  decoder.add_head();
}

}  // namespace

void build_qwen3_5(const Config& config, Model& model) {
  build_qwen3_5_text(config.with_defaults(kQwen35Defaults), std::nullopt, model);
}

void build_qwen3_5_moe(const Config& config, Model& model) {
  build_qwen3_5_text(
      config.with_defaults(R"({"num_key_value_heads": 2})").with_defaults(kQwen35Defaults),
      read_router_shape(config, 256, 8, model), model);
}

}  // namespace headrace
