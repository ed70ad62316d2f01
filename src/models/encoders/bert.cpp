#include "models/encoders/encoders.h"
#include "models/loading/multimodal.h"

namespace headrace {
namespace {

// The first checkpoints call a norm's parameters gamma and beta.
std::string modern_name(const std::string& name) {
  const std::string module = name.substr(0, name.rfind('.'));
  if (name.ends_with("LayerNorm.gamma")) return module + ".weight";
  return name.ends_with("LayerNorm.beta") ? module + ".bias" : name;
}

}  // namespace

void build_bert(const Config& config, Model& model) {
  const bool is_roberta = model.family != "bert";
  model.vocabulary = config.count("vocab_size");
  const int64_t width = model.hidden = config.count("hidden_size", 768, kMaxWidth);
  const int64_t inner = config.count("intermediate_size", 3072, kMaxWidth);
  const int64_t places = config.count("max_position_embeddings", 512);
  const int64_t first_position =
      is_roberta ? 1 + config.integer("pad_token_id", 1, 0, places - 2) : 0;
  const auto epsilon = static_cast<float>(config.number("layer_norm_eps", 1e-12));
  config.choice("position_embedding_type", {"absolute"});
  config.require("is_decoder", false);
  model.max_positions = places - first_position;
  const std::string prefix = model.name_prefix = is_roberta ? "roberta." : "bert.";
  model.unused_prefixes = {"pooler.", prefix + "pooler.", "cls.", "lm_head."};
  model.ignored_suffixes = {"embeddings.position_ids", "embeddings.token_type_ids"};
  model.respellings.emplace_back([](StoredTensors& tensors) { rename_all(tensors, modern_name); });

  EncoderBuilder builder({.modality = Modality::kText,
                          .family = "bert",
                          .geometry = {.max_rows = model.max_positions},
                          .first_position = first_position},
                         prefix, model);
  model.embedding = model.add_table(prefix + "embeddings.word_embeddings.weight", 4 * inner);
  builder.add_block(std::make_unique<EmbeddingBlock>(EmbeddingBlock::Spec{
                        {model.embedding, width},
                        builder.table("embeddings.position_embeddings.weight", {places, width})}),
                    width);
  const ParameterId types = builder.table("embeddings.token_type_embeddings.weight",
                                          {config.count("type_vocab_size", 2), width});
  builder.add_stage({"token type",
                     {{types}},
                     {width, 0, width},
                     [=](const EncoderBuilder::Input& in) {
                       return in.x.add(tape::look_up(in.weights[types], counted(1), in.x));
                     }},
                    width);
  builder.add_norm("embeddings.LayerNorm", epsilon);
  builder.add_layers({.prefix = "encoder.layer.",
                      .count = config.count("num_hidden_layers", 12, kMaxLayers),
                      .heads = read_heads(config, "num_attention_heads", 12, width),
                      .inner = inner,
                      .activation = read_gelu(config, "hidden_act", "gelu"),
                      .epsilon = epsilon,
                      .attention_norm = "attention.output.LayerNorm",
                      .qkv = {"attention.self.query", "attention.self.key", "attention.self.value"},
                      .attention_out = "attention.output.dense",
                      .mlp_norm = "output.LayerNorm",
                      .mlp_in = "intermediate.dense",
                      .mlp_out = "output.dense",
                      .has_norms_after = true});
  builder.finish();
}

}  // namespace headrace
