#include "models/families/expert_layers.h"
#include "models/families/families.h"

namespace headrace {
namespace {

LlamaVariant qwen_variant(const Config& config) {
  const int64_t layers = config.count("num_hidden_layers", {}, kMaxLayers);
  const int64_t window = config.flag("use_sliding_window", false) ? read_window(config) : 0;
  const int64_t first_sliding = config.integer("max_window_layers", 28, 0, Config::kMaxCount);
  const std::vector<std::string> types = config.strings("layer_types");
  if (config.has("layer_types") && std::ssize(types) != layers) {
    config.reject("layer_types", "Expected one type for each layer.");
  }
  LlamaVariant variant{R"({"max_position_embeddings": 32768, "num_key_value_heads": 32})"};
  for (int64_t layer = 0; layer < layers; ++layer) {
    const bool sliding = types.empty() ? layer >= first_sliding : types[layer] != "full_attention";
    if (sliding && !types.empty() && (types[layer] != "sliding_attention" || window == 0)) {
      config.reject("layer_types",
                    "Supported: full_attention, and sliding_attention with use_sliding_window.");
    }
    variant.windows.push_back(sliding ? window : 0);
  }
  return variant;
}

}  // namespace

void build_qwen2(const Config& config, Model& model) {
  LlamaVariant variant = qwen_variant(config);
  variant.qkv_bias = true;
  build_llama_variant(config, variant, model);
}

void build_qwen3(const Config& config, Model& model) {
  LlamaVariant variant = qwen_variant(config);
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  variant.qk_norm = true;
  build_llama_variant(config.with_defaults(R"({"head_dim": 128})"), variant, model);
}

void build_qwen3_moe(const Config& config, Model& model) {
  RouterShape shape = read_router_shape(config, 128, 8, model);
  shape.normalises = config.flag("norm_topk_prob", false);
  const int64_t inner = config.count("moe_intermediate_size", 768, kMaxWidth);
  const int64_t sparse_step = config.count("decoder_sparse_step", 1);
  const std::vector<int64_t> dense_layers = config.integers("mlp_only_layers");
  const bool bias = config.flag("attention_bias", false);
  LlamaVariant variant{
      .defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 4})",
      .qkv_bias = bias,
      .out_bias = bias,
      .qk_norm = true};
  // Unlike its dense sibling, it has the window on every layer or on none.
  variant.windows.assign(config.count("num_hidden_layers", {}, kMaxLayers),
                         config.flag("use_sliding_window", false) ? read_window(config) : 0);
  variant.make_experts = [&](int64_t layer, const std::string& prefix, ExpertBlock::Spec spec) {
    spec.shape = shape;
    const bool dense =
        (layer + 1) % sparse_step != 0 || std::ranges::count(dense_layers, layer) > 0;
    return dense ? nullptr
                 : make_swiglu_experts(std::move(spec), prefix,
                                       {"mlp", "gate_proj", "up_proj", "down_proj"}, inner, model);
  };
  build_llama_variant(config, variant, model);
}

}  // namespace headrace
