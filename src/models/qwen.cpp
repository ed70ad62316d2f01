#include "models/families.h"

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
  LlamaVariant variant{.default_max_positions = 32768, .default_kv_heads = 32};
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
  variant.default_head_dim = 128;
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  variant.qk_norm = true;
  build_llama_variant(config, variant, model);
}

}  // namespace headrace
