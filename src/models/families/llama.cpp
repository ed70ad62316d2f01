#include "models/blocks/mlp_block.h"
#include "models/families/families.h"

namespace headrace {

int64_t read_window(const Config& config) {
  return config.is_null("sliding_window") ? 0 : config.count("sliding_window", 4096);
}

void build_llama_variant(const Config& given, const LlamaVariant& variant, Model& model) {
  const Config config =
      given.with_defaults(variant.defaults).with_defaults(R"({"max_position_embeddings": 2048})");
  const double epsilon = config.number("rms_norm_eps", 1e-6);
  Decoder decoder(config, model, {static_cast<float>(epsilon)});
  const int64_t inner = config.count("intermediate_size", {}, kMaxWidth);
  const CacheShape heads = decoder.heads(config);
  config.choice("hidden_act", {"silu", "swish"});
  model.add_rope(read_rope(config, heads.head_dim, decoder.max_positions(), variant.default_rope));
  model.settings.update({{"layers", decoder.layers()},
                         {"heads", heads.heads},
                         {"kv_heads", heads.kv_heads},
                         {"head_dim", heads.head_dim},
                         {"inner", inner},
                         {"epsilon", epsilon},
                         {"windows", variant.windows}});

  decoder.add<EmbeddingBlock>(decoder.embedding(inner));
  for (int64_t layer = 0; layer < decoder.layers(); ++layer) {
    decoder.enter(layer);
    AttentionBlock::Spec attention{
        heads, {heads.head_dim, variant.windows.empty() ? 0 : variant.windows[layer]}};
    const ResidualFrame frame = decoder.attention(attention, {variant.qkv_bias, variant.out_bias});
    if (variant.qk_norm) decoder.add_head_norms(attention);
    if (variant.sinks) {
      attention.sinks = model.add_parameter(decoder.prefix() + "self_attn.sinks", {heads.heads});
    }
    decoder.add<AttentionBlock>(frame, attention);

    const AffineIds norm = decoder.norm("post_attention_layernorm");
    if (auto experts = variant.make_experts
                           ? variant.make_experts(layer, decoder.prefix(), decoder.experts(norm))
                           : nullptr) {
      model.blocks.push_back(std::move(experts));
    } else {
      decoder.add<MlpBlock>(decoder.mlp("mlp", norm, inner, variant.mlp_bias), Activation::kSwiGlu);
    }
  }
  decoder.add_head();
}

void build_llama(const Config& config, Model& model) {
  const bool bias = config.flag("attention_bias", false);
  build_llama_variant(
      config, {.qkv_bias = bias, .out_bias = bias, .mlp_bias = config.flag("mlp_bias", false)},
      model);
}

void build_smolvlm(const Config& config, Model& model) {
  config.choice("model_type", {"llama"});
  build_llama(config, model);
}

}  // namespace headrace
