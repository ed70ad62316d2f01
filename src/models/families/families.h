#pragma once

#include "models/families/decoder.h"

// A family maps config.json and checkpoint names onto the shared blocks. Nothing else in the engine
// depends on the architecture. Fallbacks are those of Transformers' config classes.
namespace headrace {

void build_llama(const Config& config, Model& model);
void build_mistral(const Config& config, Model& model);
void build_mixtral(const Config& config, Model& model);
void build_qwen2(const Config& config, Model& model);
void build_qwen3(const Config& config, Model& model);
void build_qwen3_moe(const Config& config, Model& model);
void build_qwen3_5(const Config& config, Model& model);
void build_qwen3_5_moe(const Config& config, Model& model);
void build_gemma3(const Config& given, Model& model);
void build_gemma4(const Config& given, Model& model);
void build_gemma4_unified(const Config& config, Model& model);
void build_gpt2(const Config& config, Model& model);
void build_gpt_oss(const Config& config, Model& model);
void build_smolvlm(const Config& config, Model& model);
void build_whisper(const Config& config, Model& model);

// The MTP heads of a `target`: Qwen3.5's from that model's text config, and Gemma 4's from the
// config of an assistant.
void build_qwen3_5_mtp(const Config& config, const Model& target, Model& model);
void build_gemma4_assistant(const Config& assistant, const Model& target, Model& model);

// How a family departs from Llama, whose layout and names it otherwise has.
struct LlamaVariant {
  const char* defaults = "{}";  // As Config::with_defaults takes them.
  RopeDefaults default_rope;
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool sinks = false;
  std::vector<int64_t> windows;  // Of each layer, with 0 for none. Empty if no layer has one.
  // Completes a spec that has its name and its norm, or returns null for a layer with a dense MLP.
  std::function<std::unique_ptr<const Block>(int64_t layer, const std::string& prefix,
                                             ExpertBlock::Spec)>
      make_experts;
};

void build_llama_variant(const Config& given, const LlamaVariant& variant, Model& model);

// The `sliding_window` of Mistral and Qwen: 4096 if absent, and 0 if null.
int64_t read_window(const Config& config);

}  // namespace headrace
