#include "base/error.h"
#include "models/families/expert_layers.h"
#include "models/families/families.h"

namespace headrace {
namespace {

constexpr const char* kGptOssDefaults = R"({"max_position_embeddings": 131072, "head_dim": 64,
    "num_key_value_heads": 8, "rms_norm_eps": 1e-5})";
constexpr const char* kGptOssRope = R"({"rope_type": "yarn", "factor": 32.0, "truncate": false,
                                        "original_max_position_embeddings": 4096})";

std::vector<int64_t> gpt_oss_windows(const Config& config) {
  std::vector<int64_t> windows;
  for (const bool full : full_layers(config, "sliding_attention", 2)) {
    if (!full && config.is_null("sliding_window")) {
      config.reject("sliding_window", "Some layers are sliding_attention.");
    }
    windows.push_back(full ? 0 : config.count("sliding_window", 128));
  }
  return windows;
}

bool is_in_mxfp4(const Config& config) {
  if (!config.has("quantization_config")) return false;
  const Config settings = config.object("quantization_config");
  if (settings.text("quant_method", "") != "mxfp4") {
    settings.reject("quant_method", "Supported: mxfp4.");
  }
  for (const char* key : {"hidden_size", "intermediate_size"}) {
    if (config.count(key) % kGroupDepth != 0) {
      config.reject(key, fmt::format("MXFP4 needs a multiple of {}.", kGroupDepth));
    }
  }
  return true;
}

}  // namespace

void build_gpt_oss(const Config& config, Model& model) {
  const RouterShape shape = read_router_shape(config, 128, 4, model);
  const int64_t inner = config.count("intermediate_size", {}, kMaxWidth);
  const Clamping clamping{static_cast<float>(config.number("swiglu_alpha", 1.702)),
                          static_cast<float>(config.number("swiglu_limit", 7))};
  const bool in_mxfp4 = is_in_mxfp4(config);
  const bool bias = config.flag("attention_bias", true);
  LlamaVariant variant{.defaults = kGptOssDefaults,
                       .default_rope = {150000, kGptOssRope},
                       .qkv_bias = bias,
                       .out_bias = bias,
                       .sinks = true,
                       .windows = gpt_oss_windows(config)};
  variant.make_experts = [&](int64_t, const std::string& prefix, ExpertBlock::Spec spec) {
    const auto add_matrices = [&](const char* matrix, int64_t out, int64_t in) {
      const std::string name = prefix + "mlp.experts." + matrix;
      std::vector<AffineIds> ids;
      if (in_mxfp4) {
        ids = add_mxfp4_stack(name, shape.experts, out, in, model);
      } else {
        for (const ParameterId id : model.add_stack(name, shape.experts, {in, out}, true)) {
          ids.push_back({id});
        }
      }
      const std::vector<ParameterId> biases = model.add_stack(name + "_bias", shape.experts, {out});
      for (int32_t i = 0; i < shape.experts; ++i) ids[i].bias = biases[i];
      return ids;
    };
    spec.shape = shape;
    spec.activation = Activation::kClampedSwiGlu;
    spec.clamping = clamping;
    spec.router = add_router(prefix + "mlp.router", spec, true, model);
    const std::vector<AffineIds> ins = add_matrices("gate_up_proj", 2 * inner, spec.hidden);
    const std::vector<AffineIds> outs = add_matrices("down_proj", spec.hidden, inner);
    for (int32_t i = 0; i < shape.experts; ++i) {
      spec.experts.push_back({{{ins[i], 2 * inner}}, outs[i]});
    }
    return std::make_unique<ExpertBlock>(std::move(spec));
  };
  build_llama_variant(config, variant, model);
}

}  // namespace headrace
