#include <cmath>

#include "models/blocks/mlp_block.h"
#include "models/families/families.h"

namespace headrace {
namespace {

// Its multimodal configs leave most of these out.
constexpr const char* kGemma3Defaults = R"({"vocab_size": 262208, "hidden_size": 2304,
    "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
    "pad_token_id": 0, "tie_word_embeddings": true, "sliding_window": 4096})";

// Transformers 4 has the two bases at the top, and a scaling for the full layers alone.
Rope read_gemma3_rope(const Config& config, bool full, int64_t head_dim, int64_t max_positions) {
  const Config own = rope_of_layer_type(config, full);
  const double theta = own.number("rope_theta", full ? config.number("rope_theta", 1e6)
                                                     : config.number("rope_local_base_freq", 1e4));
  return make_rope(config, full && config.has("rope_scaling") ? config.object("rope_scaling") : own,
                   head_dim, max_positions, {theta});
}

}  // namespace

void build_gemma3(const Config& given, Model& model) {
  const Config config = given.with_defaults(kGemma3Defaults);
  Decoder decoder(config, model, {static_cast<float>(config.number("rms_norm_eps", 1e-6)), 1});
  const int64_t inner = config.count("intermediate_size", {}, kMaxWidth);
  const CacheShape heads = decoder.heads(config);
  const bool bias = config.flag("attention_bias", false);
  const std::vector<bool> full =
      full_layers(config, "sliding_attention", config.count("sliding_window_pattern", 6));
  config.choice("hidden_activation", {"gelu_pytorch_tanh", "gelu_new"});
  config.require("use_bidirectional_attention", false);
  if (config.has("attn_logit_softcapping")) {
    config.reject("attn_logit_softcapping", "Only null is supported.");
  }

  EmbeddingBlock::Spec embedding = decoder.embedding(inner);
  embedding.tokens.scale = std::sqrt(static_cast<float>(model.hidden));
  decoder.add<EmbeddingBlock>(embedding);
  for (int64_t layer = 0; layer < decoder.layers(); ++layer) {
    decoder.enter(layer);
    AttentionBlock::Spec attention{
        heads,
        {heads.head_dim, full[layer] ? 0 : config.count("sliding_window"),
         config.count("query_pre_attn_scalar", 256), Mask::kCausalOutsideMedia},
        model.add_rope(
            read_gemma3_rope(config, full[layer], heads.head_dim, decoder.max_positions()))};
    ResidualFrame frame = decoder.attention(attention, {bias, bias});
    decoder.add_head_norms(attention);
    frame.post_norm = decoder.norm("post_attention_layernorm");
    decoder.add<AttentionBlock>(frame, attention);

    frame = decoder.mlp("mlp", decoder.norm("pre_feedforward_layernorm"), inner);
    frame.post_norm = decoder.norm("post_feedforward_layernorm");
    decoder.add<MlpBlock>(frame, Activation::kGeGlu);
  }
  decoder.add_head(static_cast<float>(config.number("final_logit_softcapping", 0)));
}

}  // namespace headrace
