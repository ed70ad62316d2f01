#include "models/families/expert_layers.h"
#include "models/families/families.h"

namespace headrace {

void build_mistral(const Config& config, Model& model) {
  if (config.has("layer_types")) {
    config.reject("layer_types", "Mistral with a window on only some layers is not supported.");
  }
  const std::vector<int64_t> windows(config.count("num_hidden_layers", {}, kMaxLayers),
                                     read_window(config));
  build_llama_variant(
      config,
      {.defaults = R"({"max_position_embeddings": 131072, "num_key_value_heads": 8})",
       .windows = windows},
      model);
}

void build_mixtral(const Config& config, Model& model) {
  const RouterShape shape = read_router_shape(config, 8, 2, model);
  const int64_t inner = config.count("intermediate_size", {}, kMaxWidth);
  LlamaVariant variant{.defaults = R"({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                      "rms_norm_eps": 1e-5})",
                       .default_rope = {1e6}};
  variant.windows.assign(config.count("num_hidden_layers", {}, kMaxLayers),
                         config.count("sliding_window", 0));
  variant.make_experts = [&](int64_t, const std::string& prefix, ExpertBlock::Spec spec) {
    spec.shape = shape;
    return make_swiglu_experts(std::move(spec), prefix, {"block_sparse_moe", "w1", "w3", "w2"},
                               inner, model);
  };
  build_llama_variant(config, variant, model);
}

}  // namespace headrace
