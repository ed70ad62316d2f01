#include <cmath>

#include "base/error.h"
#include "base/sizes.h"
#include "models/blocks/layer_inputs.h"
#include "models/blocks/mlp_block.h"
#include "models/families/expert_layers.h"
#include "models/families/families.h"

namespace headrace {
namespace {

constexpr const char* kGemma4Defaults = R"({"vocab_size": 262144, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072, "pad_token_id": 0,
    "tie_word_embeddings": true, "sliding_window": 512, "hidden_size_per_layer_input": 256,
    "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention":
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})";

// What a layer has in place of the config's own head_dim and num_key_value_heads.
Config overrides_of(const Config& config, int64_t layer, bool full) {
  if (!config.has("per_layer_config")) {
    const Config named = config.with_defaults(R"({"global_head_dim": 512})");
    if (!full) return config;
    const Config wide = named.with_alias("head_dim", "global_head_dim");
    return config.flag("attention_k_eq_v", false)
               ? wide.with_alias("num_key_value_heads", "num_global_key_value_heads")
               : wide;
  }
  const Config all = config.object("per_layer_config");
  for (const std::string& number : all.keys()) {
    if (number != fmt::format("{:0{}}", layer, number.size())) continue;
    Config own = all.object(number);
    for (const std::string& key : own.keys()) {
      if (key == "head_dim" || key == "num_key_value_heads") continue;
      own.reject(key, "A layer may have its own head_dim and num_key_value_heads.");
    }
    return own;
  }
  return config;
}

std::vector<AttentionBlock::Spec> read_attentions(const Config& config, const Decoder& decoder,
                                                  Model& model) {
  std::vector<bool> full = full_layers(config, "sliding_attention", 6);
  full.back() = true;
  std::vector<AttentionBlock::Spec> specs;
  for (int64_t layer = 0; layer < decoder.layers(); ++layer) {
    const CacheShape heads = decoder.heads(overrides_of(config, layer, full[layer]));
    const Config rope = rope_of_layer_type(config, full[layer]);
    specs.push_back(
        {.heads = heads,
         .shape = {heads.head_dim, full[layer] ? 0 : config.count("sliding_window"), 1,
                   full[layer] ? Mask::kCausal : Mask::kCausalOutsideMedia},
         .rope = model.add_rope(make_rope(config, rope, heads.head_dim, decoder.max_positions(),
                                          {rope.number("rope_theta")})),
         .normalises_values = true,
         .values_are_keys = full[layer] && config.flag("attention_k_eq_v", false)});
  }
  return specs;
}

// The last layers take the keys and values of the latest of their type that has any.
void share_keys(const Config& config, std::vector<AttentionBlock::Spec>& specs, Model& model) {
  const int64_t layers = std::ssize(specs);
  const int64_t first_borrower = layers - config.integer("num_kv_shared_layers", 0, 0, layers);
  std::array<int64_t, 2> lenders{-1, -1};
  for (int64_t layer = 0; layer < layers; ++layer) {
    const CacheShape heads = specs[layer].heads;
    int64_t& lender = lenders[specs[layer].shape.window == 0 ? 1 : 0];
    if (layer < first_borrower) {
      lender = layer;
      continue;
    }
    if (lender < 0 || specs[lender].heads != heads) {
      config.reject("num_kv_shared_layers", "Each such layer needs an earlier one of its shape.");
    }
    const BypassId id = specs[lender].shared
                            ? specs[lender].shared.value_or(BypassUse()).id
                            : model.add_bypass(2 * heads.kv_heads * heads.head_dim);
    specs[lender].shared = {id, true};
    specs[layer].shared = {id, false};
  }
}

// Adds the embedding. Returns each layer's own input, if they have any.
std::vector<BypassId> add_embeddings(const Config& config, int64_t width, Decoder& decoder,
                                     Model& model) {
  EmbeddingBlock::Spec embedding = decoder.embedding(config.count("intermediate_size"));
  embedding.tokens.scale = std::sqrt(static_cast<float>(model.hidden));
  if (width == 0) {
    decoder.add<EmbeddingBlock>(embedding);
    return {};
  }
  if (config.count("vocab_size_per_layer_input", 262144) != model.vocabulary) {
    config.reject("vocab_size_per_layer_input", "Expected the same as vocab_size.");
  }
  const std::string& prefix = model.text_prefix;
  const int64_t all = width * decoder.layers();
  const int64_t rows = ceil_div(embedding.tokens.tiles[0].rows * model.hidden, all);
  embedding.aside = {model.add_table(prefix + "embed_tokens_per_layer.weight", rows, all), all,
                     std::sqrt(static_cast<float>(width))};
  embedding.aside_bypass = model.add_bypass(all);
  decoder.add<EmbeddingBlock>(embedding);
  LayerInputsBlock::Spec spec{
      model.hidden,
      width,
      model.add_affine(prefix + "per_layer_model_projection", {all, model.hidden}),
      model.add_affine(prefix + "per_layer_projection_norm", {width}),
      decoder.form(),
      embedding.aside_bypass};
  for (int64_t layer = 0; layer < decoder.layers(); ++layer) {
    spec.layers.push_back(model.add_bypass(width));
  }
  decoder.add<LayerInputsBlock>(spec);
  return spec.layers;
}

void add_gemma4_experts(const Config& config, ResidualFrame mlp, Decoder& decoder, Model& model) {
  const std::string& prefix = decoder.prefix();
  const int64_t inner = config.count("moe_intermediate_size", {}, kMaxWidth);
  ExpertBlock::Spec spec = decoder.experts(decoder.norm("pre_feedforward_layernorm_2"));
  const int64_t experts = config.count("num_experts", {}, kMaxExperts);
  spec.shape = {static_cast<int32_t>(experts),
                static_cast<int32_t>(config.count("top_k_experts", {}, experts))};
  spec.activation = Activation::kGeGlu;
  spec.router = add_router(prefix + "router.proj", spec, false, model);
  spec.router_norm = {model.add_parameter(prefix + "router.scale", {model.hidden})};
  spec.logit_scale = 1 / std::sqrt(static_cast<float>(model.hidden));
  spec.gate_scales = model.add_parameter(prefix + "router.per_expert_scale", {experts});
  spec.shared = {.frame = std::move(mlp),
                 .activation = Activation::kGeGlu,
                 .own_norm = decoder.norm("post_feedforward_layernorm_1"),
                 .experts_norm = decoder.norm("post_feedforward_layernorm_2")};
  const auto ins =
      model.add_stack(prefix + "experts.gate_up_proj", experts, {2 * inner, model.hidden});
  const auto outs = model.add_stack(prefix + "experts.down_proj", experts, {model.hidden, inner});
  for (int64_t i = 0; i < experts; ++i) {
    spec.experts.push_back({{{{ins[i]}, 2 * inner}}, {outs[i]}});
  }
  decoder.add<ExpertBlock>(std::move(spec));
}

// `inputs` are those of the layers, if they have any.
void add_gemma4_layers(const Config& config, std::vector<AttentionBlock::Spec> attentions,
                       const std::vector<BypassId>& inputs, Decoder& decoder, Model& model) {
  const int64_t inner = config.count("intermediate_size", {}, kMaxWidth);
  const int64_t width = inputs.empty() ? 0 : model.bypasses[inputs[0]].width;
  const bool bias = config.flag("attention_bias", false);
  config.choice("hidden_activation", {"gelu_pytorch_tanh", "gelu_new"});
  config.choice("use_bidirectional_attention", {"vision"});
  for (int64_t layer = 0; layer < decoder.layers(); ++layer) {
    decoder.enter(layer);
    AttentionBlock::Spec& attention = attentions[layer];
    ResidualFrame frame = decoder.attention(attention, {bias, bias});
    decoder.add_head_norms(attention);
    frame.post_norm = decoder.norm("post_attention_layernorm");
    decoder.add<AttentionBlock>(frame, attention);
    // Checkpoints have some of these even where they are not used.
    for (const char* name : {"self_attn.k_", "self_attn.v_"}) {
      if (attention.borrows()) model.unused_prefixes.push_back(decoder.prefix() + name);
    }

    const bool is_wide = attention.borrows() && config.flag("use_double_wide_mlp", false);
    const ParameterId scale = model.add_parameter(decoder.prefix() + "layer_scalar", {1});
    frame =
        decoder.mlp("mlp", decoder.norm("pre_feedforward_layernorm"), inner * (is_wide ? 2 : 1));
    frame.post_norm = decoder.norm("post_feedforward_layernorm");
    if (width == 0) frame.scale = scale;
    if (config.flag("enable_moe_block", false)) {
      add_gemma4_experts(config, frame, decoder, model);
    } else {
      decoder.add<MlpBlock>(frame, Activation::kGeGlu);
    }
    if (width == 0) continue;

    frame = decoder.frame("own input", {});
    frame.in = {decoder.project("per_layer_input_gate", width, model.hidden)};
    frame.out = decoder.project("per_layer_projection", model.hidden, width).ids;
    frame.post_norm = decoder.norm("post_per_layer_input_norm");
    frame.scale = scale;
    decoder.add<LayerInputGate>(frame, inputs[layer]);
  }
}

NormForm gemma4_norms(const Config& config) {
  return {static_cast<float>(config.number("rms_norm_eps", 1e-6))};
}

}  // namespace

void build_gemma4(const Config& given, Model& model) {
  const Config config = given.with_defaults(kGemma4Defaults);
  Decoder decoder(config, model, gemma4_norms(config));
  const int64_t width =
      config.integer("hidden_size_per_layer_input", 0, 0, kMaxWidth / decoder.layers());
  std::vector<AttentionBlock::Spec> attentions = read_attentions(config, decoder, model);
  share_keys(config, attentions, model);
  add_gemma4_layers(config, attentions, add_embeddings(config, width, decoder, model), decoder,
                    model);
  decoder.add_head(static_cast<float>(config.number("final_logit_softcapping", 0)));
}

void build_gemma4_assistant(const Config& assistant, const Model& target, Model& model) {
  const Config config = assistant.object("text_config").with_defaults(kGemma4Defaults);
  Decoder decoder(config, model, gemma4_norms(config));
  if (assistant.count("backbone_hidden_size", 1536) != target.hidden) {
    assistant.reject("backbone_hidden_size",
                     fmt::format("The model's hidden_size is {}.", target.hidden));
  }
  config.require("enable_moe_block", false);
  decoder.add_mtp_input(target, model.borrow_table(target, target.embedding),
                        std::sqrt(static_cast<float>(target.hidden)), "pre_projection");
  std::vector<AttentionBlock::Spec> attentions = read_attentions(config, decoder, model);
  for (AttentionBlock::Spec& spec : attentions) {
    spec.shared = {model.add_bypass(2 * spec.heads.kv_heads * spec.heads.head_dim), false};
    // Its own token has no key yet, and takes one place of the window.
    if (spec.shape.window > 1) --spec.shape.window;
  }
  add_gemma4_layers(config, attentions, {}, decoder, model);

  Head::Spec head{model.hidden, model.add_affine("model.norm", {model.hidden}), decoder.form()};
  const auto add_to_state = [&](const char* name, int64_t width) {
    head.to_state.push_back({model.add_affine(name, {width, model.hidden}), width});
  };
  add_to_state("post_projection", target.hidden);
  MtpHead& mtp = model.mtp.value();
  mtp.reads_models_cache = true;
  if (assistant.flag("use_ordered_embeddings", false)) {
    mtp.clusters = assistant.count("num_centroids", 2048, model.vocabulary);
    mtp.top_clusters = assistant.count("centroid_intermediate_top_k", 32, mtp.clusters);
    add_to_state("masked_embedding.centroids", mtp.clusters);
  }
  const bool tied = assistant.flag("tie_word_embeddings", true);
  model.unused_prefixes.emplace_back(tied ? "lm_head." : "model.embed_tokens.");
  model.head = std::make_unique<Head>(
      head, model.add_table(tied ? "model.embed_tokens.weight" : "lm_head.weight",
                            config.count("intermediate_size")));
}

void build_gemma4_unified(const Config& config, Model& model) {
  build_gemma4(config.with_defaults(R"({"max_position_embeddings": 262144, "sliding_window": 1024,
                                        "hidden_size_per_layer_input": 0})"),
               model);
}

}  // namespace headrace
