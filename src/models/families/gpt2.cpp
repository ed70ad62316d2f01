#include "base/error.h"
#include "models/blocks/mlp_block.h"
#include "models/families/families.h"

namespace headrace {

void build_gpt2(const Config& config, Model& model) {
  model.vocabulary = config.count("vocab_size");
  const int64_t hidden = model.hidden = config.count("n_embd", {}, kMaxWidth);
  const int64_t inner = config.count("n_inner", 4 * hidden, kMaxWidth);
  const int64_t layers = config.count("n_layer", {}, kMaxLayers);
  const int64_t heads = config.count("n_head");
  const auto epsilon = static_cast<float>(config.number("layer_norm_epsilon", 1e-5));
  if (hidden % heads != 0 || hidden / heads > kMaxHeadDim) {
    config.reject("n_head",
                  fmt::format("Expected to divide n_embd into heads of at most {}.", kMaxHeadDim));
  }
  config.choice("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  config.require("scale_attn_weights", true);
  config.require("scale_attn_by_inverse_layer_idx", false);
  config.require("add_cross_attention", false);
  model.note_dropout(config, {"embd_pdrop", "attn_pdrop", "resid_pdrop"}, 0.1);
  model.max_positions = config.count("n_positions", 1024);
  model.name_prefix = "transformer.";
  model.ignored_suffixes = {".attn.bias", ".attn.masked_bias"};

  const EmbeddingBlock::Spec embedding{
      {model.add_table("transformer.wte.weight", inner), hidden},
      model.add_parameter("transformer.wpe.weight", {model.max_positions, hidden})};
  model.blocks.push_back(std::make_unique<EmbeddingBlock>(embedding));

  for (int64_t layer = 0; layer < layers; ++layer) {
    const auto frame = [&](const char* kind, const char* norm, const std::string& module,
                           const char* in, int64_t projected, int64_t mixed) {
      const std::string prefix = fmt::format("transformer.h.{}.", layer);
      return ResidualFrame{
          .name = fmt::format("layer {} {}", layer, kind),
          .hidden = hidden,
          .norm = model.add_affine(prefix + norm, {hidden}, hidden),
          .form = {epsilon},
          .in = {{model.add_affine(prefix + module + in, {hidden, projected}, projected, true),
                  projected}},
          .out = model.add_affine(prefix + module + "c_proj", {mixed, hidden}, hidden, true)};
    };
    model.blocks.push_back(std::make_unique<AttentionBlock>(
        frame("attention", "ln_1", "attn.", "c_attn", 3 * hidden, hidden),
        AttentionBlock::Spec{{heads, heads, hidden / heads}, {hidden / heads}}));
    model.blocks.push_back(std::make_unique<MlpBlock>(
        frame("mlp", "ln_2", "mlp.", "c_fc", inner, inner), Activation::kGelu));
  }
  model.add_head({hidden, model.add_affine("transformer.ln_f", {hidden}, hidden), {epsilon}},
                 embedding.tokens.tiles, config.flag("tie_word_embeddings", true));
}

}  // namespace headrace
