#include "models/blocks/cross_attention_block.h"
#include "models/blocks/mlp_block.h"
#include "models/encoders/encoders.h"
#include "models/families/families.h"
#include "models/loading/multimodal.h"

namespace headrace {
namespace {

void add_whisper_layer(const Config& config, int64_t layer, BypassId features, Model& model) {
  const int64_t hidden = model.hidden;
  const int64_t heads = read_heads(config, "decoder_attention_heads", 6, hidden);
  const int64_t inner = config.count("decoder_ffn_dim", 1536, kMaxWidth);
  const CacheShape shape{heads, heads, hidden / heads};
  const std::string prefix = fmt::format("{}layers.{}.", model.text_prefix, layer);
  const auto project = [&](const std::string& name, int64_t out, int64_t in) {
    return Projection{
        model.add_affine(prefix + name, {out, in}, name.ends_with("k_proj") ? 0 : out), out};
  };
  const auto square = [&](const std::string& name) { return project(name, hidden, hidden); };
  const auto frame = [&](const char* kind, const char* norm) {
    return ResidualFrame{fmt::format("layer {} {}", layer, kind),
                         hidden,
                         model.add_affine(prefix + norm, {hidden}, hidden),
                         {EncoderLayers().epsilon}};
  };

  ResidualFrame own = frame("attention", "self_attn_layer_norm");
  own.in = {square("self_attn.q_proj"), square("self_attn.k_proj"), square("self_attn.v_proj")};
  own.out = square("self_attn.out_proj").ids;
  model.blocks.push_back(
      std::make_unique<AttentionBlock>(own, AttentionBlock::Spec{shape, {shape.head_dim}}));

  own = frame("cross-attention", "encoder_attn_layer_norm");
  own.in = {square("encoder_attn.q_proj")};
  own.out = square("encoder_attn.out_proj").ids;
  model.blocks.push_back(std::make_unique<CrossAttentionBlock>(
      own, CrossAttentionBlock::Spec{shape, square("encoder_attn.k_proj").ids,
                                     square("encoder_attn.v_proj").ids, features}));

  own = frame("mlp", "final_layer_norm");
  own.in = {project("fc1", inner, hidden)};
  own.out = project("fc2", hidden, inner).ids;
  model.blocks.push_back(
      std::make_unique<MlpBlock>(own, read_gelu(config, "activation_function", "gelu")));
}

}  // namespace

void build_whisper(const Config& config, Model& model) {
  model.vocabulary = config.count("vocab_size");
  const int64_t hidden = model.hidden = config.count("d_model", 384, kMaxWidth);
  model.max_positions = config.count("max_target_positions", 448);
  config.require("scale_embedding", false);
  config.require("tie_word_embeddings", true);
  model.note_dropout(config,
                     {"dropout", "attention_dropout", "activation_dropout", "encoder_layerdrop",
                      "decoder_layerdrop"},
                     0);
  if (config.flag("apply_spec_augment", false)) {
    model.notes.emplace_back(
        "training applies no SpecAugment, though config.json has apply_spec_augment");
  }
  model.text_prefix = "model.decoder.";
  model.name_prefix = "model.";
  model.respellings.emplace_back(
      [](StoredTensors& tensors) { respell_start(tensors, {"proj_out."}, "lm_head."); });

  EmbeddingBlock::Spec embedding{
      {model.add_table("model.decoder.embed_tokens.weight", config.count("decoder_ffn_dim", 1536)),
       hidden},
      model.add_parameter("model.decoder.embed_positions.weight", {model.max_positions, hidden})};
  if (config.has("pad_token_id")) {
    embedding.padding_id = config.integer("pad_token_id", {}, 0, model.vocabulary - 1);
  }
  model.blocks.push_back(std::make_unique<EmbeddingBlock>(embedding));
  const BypassId features = begin_whisper(config, "model.encoder.", true, model).finish();
  for (int64_t layer = 0; layer < config.count("decoder_layers", 4, kMaxLayers); ++layer) {
    add_whisper_layer(config, layer, features, model);
  }
  model.add_head({hidden,
                  model.add_affine("model.decoder.layer_norm", {hidden}, hidden),
                  {EncoderLayers().epsilon}},
                 embedding.tokens.tiles, true);
}

}  // namespace headrace
