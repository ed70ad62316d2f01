#pragma once

#include <ATen/ops/empty.h>

#include "base/random.h"
#include "formats/safetensors_writer.h"
#include "models/adapters/peft.h"
#include "models/loading/weights_writer.h"
#include "support/basics.h"
#include "train/data/dataset.h"

namespace headrace {

// Between them they use every block and every option of one. No size is a multiple of a vector.
inline constexpr std::array kTinyConfigs = {
    R"({"model_type": "qwen3", "vocab_size": 301, "hidden_size": 70, "intermediate_size": 150,
        "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 18,
        "use_sliding_window": true, "sliding_window": 21, "max_window_layers": 2})",
    R"({"model_type": "llama", "vocab_size": 301, "hidden_size": 66, "intermediate_size": 1601,
        "num_hidden_layers": 2, "num_attention_heads": 3, "tie_word_embeddings": true})",
    R"({"model_type": "gpt2", "vocab_size": 301, "n_embd": 57, "n_head": 3, "n_layer": 2})",
    R"({"model_type": "qwen3_5_moe_text", "vocab_size": 301, "hidden_size": 38, "head_dim": 16,
        "num_hidden_layers": 3, "num_attention_heads": 2, "full_attention_interval": 2,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 21,
        "linear_value_head_dim": 35, "num_experts": 3, "num_experts_per_tok": 2,
        "moe_intermediate_size": 19, "shared_expert_intermediate_size": 150})",
    R"({"model_type": "gemma4_text", "vocab_size": 301, "hidden_size": 38, "intermediate_size": 150,
        "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 10,
        "global_head_dim": 18, "attention_k_eq_v": true, "num_kv_shared_layers": 2,
        "layer_types": ["full_attention", "full_attention", "full_attention"],
        "hidden_size_per_layer_input": 7, "vocab_size_per_layer_input": 301,
        "enable_moe_block": true, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 19,
        "final_logit_softcapping": 3})",
};

// Saves a model of this config with seeded weights, and opens it.
inline Model make_tiny_model(const std::string& config, const TempFolder& folder) {
  const Model shape = build_model(Config::read(folder.write("config.json", config)));
  std::vector<SafetensorsWriter::Tensor> tensors;
  tensors.reserve(shape.parameters.size());
  for (const Parameter& parameter : shape.parameters) {
    if (parameter.first_row > 0) continue;
    tensors.push_back({parameter.name, parameter.tensor_shape(),
                       parameter.is_quantised() ? std::nullopt : std::optional(DType::kF32)});
  }
  SafetensorsWriter writer(folder.path(), tensors);
  Dice dice(0);
  for (int64_t index = 0; index < std::ssize(tensors); ++index) {
    if (!tensors[index].dtype) {
      std::string bytes = dice.bytes(element_count(tensors[index].shape));
      for (char& byte : bytes) {
        if (tensors[index].name.ends_with("_scales")) byte = static_cast<char>(120 + (byte & 3));
      }
      writer.write(index, 0, std::as_bytes(std::span(bytes)));
      continue;
    }
    float centre = tensors[index].shape.size() == 1 ? 0.5F : 0;
    if (tensors[index].shape.empty()) centre = tensors[index].name.ends_with("_min") ? -1 : 1;
    std::vector<float> values(element_count(tensors[index].shape));
    for (float& value : values) {
      value = centre + static_cast<float>(dice.between(-1000, 1000)) * 2e-4F;
    }
    writer.write(index, 0, std::as_bytes(std::span(values)));
  }
  return open_model(folder.path());
}

// Tokens in two tiles, out of order, and with a run across their border.
inline LoraOptions tiny_lora(int64_t rank = 5) {
  return {.rank = rank, .alpha = 7, .dropout = 0.2, .tokens = {300, 3, 149, 150, 151, 7, 8}};
}

// One that changes the model from the start, unlike a new one.
inline Model with_adapter(Model model, const LoraOptions& options = tiny_lora(),
                          uint64_t seed = 0) {
  add_trained_adapter(model, options, seed);
  for (Parameter& parameter : std::span(model.parameters).subspan(model.own().size())) {
    parameter.initialise = [key = seed = random_bits(seed, 0)](int64_t at, std::span<float> out) {
      for (float& value : out) {
        value = static_cast<float>(random_bits(key, at++) % 2001) * 1e-4F - 0.1F;
      }
    };
  }
  return model;
}

// Saves such an adapter for the model in `model_folder`, as PEFT would.
inline void save_tiny_adapter(const TempFolder& model_folder, const TempFolder& folder,
                              const LoraOptions& options, uint64_t seed) {
  const Model model = with_adapter(open_model(model_folder.path()), options, seed);
  const std::vector<Parameter> trained = model.trained();
  WeightsWriter writer(folder.path(), trained, DType::kF32, true);
  for (size_t i = 0; i < trained.size(); ++i) {
    std::vector<float> values(trained[i].size());
    trained[i].initialise(0, values);
    writer.write(i, 0, std::as_bytes(std::span(values)));
  }
  folder.write(kAdapterConfigName, model.adapters[0].config);
}

inline constexpr int64_t kLongest = 60;
inline constexpr int64_t kExamples = 9;

inline Batch random_batch(uint64_t seed, int64_t length = 0) {
  Dice dice(seed);
  Batch batch(kExamples);
  for (Example& example : batch) {
    for (int64_t left = length > 0 ? length : dice.between(2, kLongest); left > 0; --left) {
      example.ids.push_back(static_cast<int32_t>(dice.between(0, 300)));
      example.labels.push_back(left == 1 || dice.flip() ? example.ids.back() : kIgnoredLabel);
    }
  }
  return batch;
}

}  // namespace headrace
