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

// What a model's layers and its MTP head's one are both made from.
class Qwen35Layers {
 public:
  Qwen35Layers(const Config& given, bool has_experts, Model& model)
      : config_(given.with_defaults(has_experts ? R"({"num_key_value_heads": 2})" : "{}")
                    .with_defaults(kQwen35Defaults)),
        model_(model),
        router_(has_experts ? std::optional(read_router_shape(config_, 256, 8, model))
                            : std::nullopt) {
    config_.choice("hidden_act", {"silu", "swish"});
    config_.require("attn_output_gate", true);
    // For text, the three positions of its multimodal rope are one.
    model.add_rope(read_rope(config_, heads_.head_dim, decoder_.max_positions(), {.share = 0.25}));
  }

  void build_model() {
    const std::vector<bool> full =
        full_layers(config_, "linear_attention", config_.count("full_attention_interval", 4));
    model_.unused_prefixes = {"mtp."};
    decoder_.add<EmbeddingBlock>(decoder_.embedding(inner_));
    for (int64_t layer = 0; layer < decoder_.layers(); ++layer) add_layer(layer, full[layer]);
    decoder_.add_head();
  }

  void build_mtp_head(const Model& target) {
    model_.text_prefix = "mtp.";
    const Tiles embedding = model_.borrow_table(target, target.embedding);
    decoder_.add_mtp_input(target, embedding, 1, "mtp.fc",
                           {"mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"});
    add_layer(0, true);
    model_.head = std::make_unique<Head>(
        Head::Spec{model_.hidden, model_.add_affine("mtp.norm", {model_.hidden}), decoder_.form()},
        target.tied_to_head.empty() ? model_.borrow_table(target, target.head->table())
                                    : embedding);
  }

 private:
  void add_layer(int64_t layer, bool is_full) {
    decoder_.enter(layer);
    if (is_full) {
      const bool bias = config_.flag("attention_bias", false);
      AttentionBlock::Spec attention{.heads = heads_, .shape = {heads_.head_dim}, .is_gated = true};
      const ResidualFrame frame = decoder_.attention(attention, {bias, bias});
      decoder_.add_head_norms(attention);
      decoder_.add<AttentionBlock>(frame, attention);
    } else {
      add_linear_attention(config_, decoder_, model_);
    }
    const AffineIds norm = decoder_.norm("post_attention_layernorm");
    if (!router_) {
      decoder_.add<MlpBlock>(decoder_.mlp("mlp", norm, inner_), Activation::kSwiGlu);
      return;
    }
    SharedMlp shared{.frame = decoder_.mlp("mlp.shared_expert", norm, inner_), .is_gated = true};
    shared.frame.in.push_back(project_exactly("mlp.shared_expert_gate", 1, decoder_, model_));
    ExpertBlock::Spec spec = decoder_.experts(norm);
    spec.shape = *router_;
    spec.shared = std::move(shared);
    model_.blocks.push_back(make_swiglu_experts(
        std::move(spec), decoder_.prefix(), {"mlp", "gate_proj", "up_proj", "down_proj"},
        config_.count("moe_intermediate_size", 512, kMaxWidth), model_));
  }

  const Config config_;
  Model& model_;
  const std::optional<RouterShape> router_;
  Decoder decoder_{config_, model_, {static_cast<float>(config_.number("rms_norm_eps", 1e-6)), 1}};
  const int64_t inner_ = router_ ? config_.count("shared_expert_intermediate_size", 512, kMaxWidth)
                                 : config_.count("intermediate_size", {}, kMaxWidth);
  const CacheShape heads_ = decoder_.heads(config_);
};

}  // namespace

void build_qwen3_5(const Config& config, Model& model) {
  Qwen35Layers(config, false, model).build_model();
}

void build_qwen3_5_moe(const Config& config, Model& model) {
  Qwen35Layers(config, true, model).build_model();
}

void build_qwen3_5_mtp(const Config& config, const Model& target, Model& model) {
  Qwen35Layers(config, target.has_experts(), model).build_mtp_head(target);
}

}  // namespace headrace
