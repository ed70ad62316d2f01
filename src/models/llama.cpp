#include "base/error.h"
#include "models/attention_block.h"
#include "models/embedding_block.h"
#include "models/families.h"
#include "models/mlp_block.h"

namespace headrace {

int64_t read_window(const Config& config) {
  return config.is_null("sliding_window") ? 0 : config.count("sliding_window", 4096);
}

void build_llama_variant(const Config& config, const LlamaVariant& variant, Model& model) {
  const int64_t hidden = model.hidden = config.count("hidden_size", {}, kMaxWidth);
  const int64_t inner = config.count("intermediate_size", {}, kMaxWidth);
  const int64_t layers = config.count("num_hidden_layers", {}, kMaxLayers);
  const int64_t heads = config.count("num_attention_heads", {}, hidden);
  const bool one_each = variant.default_kv_heads == 0 || config.is_null("num_key_value_heads");
  const int64_t kv_heads =
      config.count("num_key_value_heads", one_each ? heads : variant.default_kv_heads);
  const int64_t head_dim = config.count(
      "head_dim", variant.default_head_dim > 0 ? variant.default_head_dim : hidden / heads);
  const auto epsilon = static_cast<float>(config.number("rms_norm_eps", variant.default_epsilon));
  if (heads % kv_heads != 0) {
    config.reject("num_key_value_heads", fmt::format("Expected a divisor of the {} heads.", heads));
  }
  if (head_dim % 2 != 0 || head_dim > kMaxHeadDim) {
    config.reject(config.has("head_dim") ? "head_dim" : "num_attention_heads",
                  fmt::format("A head's size must be even and at most {}, but is {}.", kMaxHeadDim,
                              head_dim));
  }
  config.choice("hidden_act", {"silu", "swish"});
  config.require("is_causal", true);
  model.note_dropout(config, {"attention_dropout"}, 0);
  model.rope = read_rope(config, head_dim,
                         config.count("max_position_embeddings", variant.default_max_positions),
                         variant.default_rope);
  model.max_positions = model.rope.max_positions;
  model.name_prefix = "model.";
  model.ignored_suffixes = {"rotary_emb.inv_freq"};

  EmbeddingBlock::Spec embedding{hidden, model.add_table("model.embed_tokens.weight", inner)};
  if (config.has("pad_token_id")) {
    const int64_t id = config.integer("pad_token_id", {}, -model.vocabulary, model.vocabulary - 1);
    embedding.padding_id = id < 0 ? id + model.vocabulary : id;
  }
  model.blocks.push_back(std::make_unique<EmbeddingBlock>(embedding));

  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string prefix = fmt::format("model.layers.{}.", layer);
    const auto norm = [&](const char* name, int64_t width) {
      return model.add_affine(prefix + name, {width});
    };
    const auto project = [&](const char* name, int64_t out, int64_t in, bool bias) {
      return Projection{model.add_affine(prefix + name, {out, in}, bias ? out : 0), out};
    };
    ResidualBlock::Frame frame{
        .name = fmt::format("layer {} attention", layer),
        .hidden = hidden,
        .norm = norm("input_layernorm", hidden),
        .epsilon = epsilon,
        .in = {project("self_attn.q_proj", heads * head_dim, hidden, variant.qkv_bias),
               project("self_attn.k_proj", kv_heads * head_dim, hidden, variant.qkv_bias),
               project("self_attn.v_proj", kv_heads * head_dim, hidden, variant.qkv_bias)},
        .out = project("self_attn.o_proj", hidden, heads * head_dim, variant.out_bias).ids};
    AttentionBlock::Spec attention{
        heads, {head_dim, variant.windows.empty() ? 0 : variant.windows[layer]}};
    if (variant.qk_norm) {
      attention.q_norm = norm("self_attn.q_norm", head_dim);
      attention.k_norm = norm("self_attn.k_norm", head_dim);
    }
    if (variant.sinks) attention.sinks = model.add_parameter(prefix + "self_attn.sinks", {heads});
    model.blocks.push_back(std::make_unique<AttentionBlock>(frame, attention));

    frame.norm = norm("post_attention_layernorm", hidden);
    const ExpertBlock::Spec spec{fmt::format("layer {} experts", layer), hidden, frame.norm,
                                 epsilon};
    if (auto experts = variant.make_experts ? variant.make_experts(layer, prefix, spec) : nullptr) {
      model.blocks.push_back(std::move(experts));
      continue;
    }
    frame.name = fmt::format("layer {} mlp", layer);
    frame.in = {project("mlp.gate_proj", inner, hidden, variant.mlp_bias),
                project("mlp.up_proj", inner, hidden, variant.mlp_bias)};
    frame.out = project("mlp.down_proj", hidden, inner, variant.mlp_bias).ids;
    model.blocks.push_back(std::make_unique<MlpBlock>(frame, Activation::kSwiGlu));
  }
  model.add_head(model.add_affine("model.norm", {hidden}), epsilon, embedding.tokens,
                 config.flag("tie_word_embeddings", false));
}

void build_llama(const Config& config, Model& model) {
  const bool bias = config.flag("attention_bias", false);
  build_llama_variant(
      config, {.qkv_bias = bias, .out_bias = bias, .mlp_bias = config.flag("mlp_bias", false)},
      model);
}

}  // namespace headrace
