#include "models/families.h"

namespace headrace {

void build_mistral(const Config& config, Model& model) {
  if (config.has("layer_types")) {
    config.reject("layer_types", "Mistral with a window on only some layers is not supported.");
  }
  const std::vector<int64_t> windows(config.count("num_hidden_layers", {}, kMaxLayers),
                                     read_window(config));
  build_llama_variant(
      config, {.default_max_positions = 131072, .default_kv_heads = 8, .windows = windows}, model);
}

}  // namespace headrace
