#include "models/families/decoder.h"

#include "base/error.h"
#include "models/blocks/mtp_input.h"

namespace headrace {

std::vector<bool> full_layers(const Config& config, const std::string& other, int64_t period) {
  const int64_t layers = config.count("num_hidden_layers", {}, kMaxLayers);
  const std::vector<std::string> types = config.strings("layer_types");
  if (config.has("layer_types") && std::ssize(types) != layers) {
    config.reject("layer_types", "Expected one type for each layer.");
  }
  std::vector<bool> full;
  for (int64_t layer = 0; layer < layers; ++layer) {
    full.push_back(types.empty() ? (layer + 1) % period == 0 : types[layer] == "full_attention");
    if (!types.empty() && !full.back() && types[layer] != other) {
      config.reject("layer_types", fmt::format("Supported: full_attention, {}.", other));
    }
  }
  return full;
}

Decoder::Decoder(const Config& config, Model& model, NormForm form)
    : config_(config),
      model_(model),
      form_(form),
      layers_(config.count("num_hidden_layers", {}, kMaxLayers)) {
  model.vocabulary = config.count("vocab_size");
  model.hidden = config.count("hidden_size", {}, kMaxWidth);
  config.require("is_causal", true);
  model.note_dropout(config, {"attention_dropout"}, 0);
  model.name_prefix = "model.";
  model.ignored_suffixes = {"rotary_emb.inv_freq"};
}

CacheShape Decoder::heads(const Config& layer) const {
  const auto holder = [&](const char* key) -> const Config& {
    return layer.has(key) ? layer : config_;
  };
  const int64_t heads = config_.count("num_attention_heads", {}, model_.hidden);
  const int64_t kv_heads = holder("num_key_value_heads").count("num_key_value_heads", heads);
  const int64_t head_dim = holder("head_dim").count("head_dim", model_.hidden / heads);
  if (heads % kv_heads != 0) {
    holder("num_key_value_heads")
        .reject("num_key_value_heads", fmt::format("Expected a divisor of the {} heads.", heads));
  }
  if (head_dim % 2 != 0 || head_dim > kMaxHeadDim) {
    const Config& own = holder("head_dim");
    own.reject(own.has("head_dim") ? "head_dim" : "num_attention_heads",
               fmt::format("A head's size must be even and at most {}, but is {}.", kMaxHeadDim,
                           head_dim));
  }
  return {heads, kv_heads, head_dim};
}

void Decoder::enter(int64_t layer) {
  layer_ = layer;
  prefix_ = fmt::format("{}layers.{}.", model_.text_prefix, layer);
}

AffineIds Decoder::norm(const std::string& name, int64_t width) {
  return model_.add_affine(prefix_ + name, {width});
}

Projection Decoder::project(const std::string& name, int64_t out, int64_t in, bool bias) {
  return {model_.add_affine(prefix_ + name, {out, in}, bias ? out : 0), out};
}

ResidualFrame Decoder::frame(const char* kind, AffineIds norm) const {
  return {fmt::format("layer {} {}", layer_, kind), model_.hidden, norm, form_};
}

ResidualFrame Decoder::attention(const AttentionBlock::Spec& spec, Biases biases) {
  const auto [heads, kv_heads, head_dim] = spec.heads;
  ResidualFrame own = frame("attention", norm("input_layernorm"));
  const auto add_in = [&](const char* name, int64_t count) {
    own.in.push_back(project(name, count * head_dim, model_.hidden, biases.in));
  };
  add_in("self_attn.q_proj", spec.is_gated ? 2 * heads : heads);
  if (!spec.borrows()) add_in("self_attn.k_proj", kv_heads);
  if (!spec.borrows() && !spec.values_are_keys) add_in("self_attn.v_proj", kv_heads);
  own.out = project("self_attn.o_proj", model_.hidden, heads * head_dim, biases.out).ids;
  return own;
}

void Decoder::add_head_norms(AttentionBlock::Spec& spec) {
  spec.q_norm = norm("self_attn.q_norm", spec.heads.head_dim);
  if (!spec.borrows()) spec.k_norm = norm("self_attn.k_norm", spec.heads.head_dim);
}

ResidualFrame Decoder::mlp(const std::string& module, AffineIds norm, int64_t inner, bool bias) {
  ResidualFrame own = frame("mlp", norm);
  own.in = {project(module + ".gate_proj", inner, model_.hidden, bias),
            project(module + ".up_proj", inner, model_.hidden, bias)};
  own.out = project(module + ".down_proj", model_.hidden, inner, bias).ids;
  return own;
}

ExpertBlock::Spec Decoder::experts(AffineIds norm) const {
  return {fmt::format("layer {} experts", layer_), model_.hidden, norm, form_};
}

EmbeddingBlock::Spec Decoder::embedding(int64_t tile_rows) {
  tokens_ = model_.add_table(model_.text_prefix + "embed_tokens.weight", tile_rows);
  EmbeddingBlock::Spec spec{{tokens_, model_.hidden}};
  if (config_.has("pad_token_id")) {
    const int64_t size = model_.vocabulary;
    const int64_t id = config_.integer("pad_token_id", {}, -size, size - 1);
    spec.padding_id = id < 0 ? id + size : id;
  }
  return spec;
}

void Decoder::add_mtp_input(const Model& target, const Tiles& embedding, float scale,
                            const std::string& projection,
                            const std::array<std::string, 2>& norms) {
  const int64_t width = target.hidden;
  MtpInput::Spec spec{width,
                      model_.hidden,
                      {model_.add_bypass(width), model_.add_bypass(width)},
                      model_.add_affine(projection, {model_.hidden, 2 * width}),
                      {},
                      form_};
  for (size_t i = 0; i < norms.size() && !norms[i].empty(); ++i) {
    spec.norms[i] = model_.add_affine(norms[i], {width});
  }
  model_.mtp = {spec.inputs[1]};
  add<EmbeddingBlock>(
      EmbeddingBlock::Spec{.aside = {embedding, width, scale}, .aside_bypass = spec.inputs[0]});
  add<MtpInput>(spec);
}

void Decoder::add_head(float cap) {
  model_.add_head(
      {model_.hidden, model_.add_affine(model_.text_prefix + "norm", {model_.hidden}), form_, cap},
      tokens_, config_.flag("tie_word_embeddings", false));
}

}  // namespace headrace
