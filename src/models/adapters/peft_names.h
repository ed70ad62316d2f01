#pragma once

#include <set>

#include "io/json.h"
#include "models/core/model.h"

// The names in an adapter. PEFT takes them from the modules of the class that it adapts, so those
// of a language model differ alone and as part of a multimodal model. Inside, they are the latter.
namespace headrace {

inline constexpr std::string_view kPeftPrefix = "base_model.model.";
inline constexpr const char* kAlonePrefix = "model.";

// Such as model.layers.0.mlp.up_proj.
std::string module_of(const Parameter& weight);
// Of one of the adapter's tensors for that weight, such as lora_A.weight.
std::string peft_name(const Parameter& weight, std::string_view tensor);

// What the language model's modules start with in an adapter's file. Empty if no name tells.
std::optional<std::string> prefix_in(const StoredTensors& tensors);
// Whether AutoModelForCausalLM loads only the language model of this multimodal one.
bool is_loaded_alone(const Model& model);

// The target_modules for these weights. Those of the language model are all with these endings.
Json target_modules(const Model& model, const std::set<std::string>& endings,
                    std::span<const ParameterId> weights);
// A name in Gemma 3's tower, of any spelling, as its modules have it. Others stay as they are.
std::string tower_name(const std::string& name);

// What a resume compares of a parameter's name and of an adapter's config. Neither depends on the
// class that the adapter is written for.
std::string compared_name(const std::string& name);
Json compared_config(const Adapter& adapter);

}  // namespace headrace
