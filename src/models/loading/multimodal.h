#pragma once

#include "formats/safetensors.h"

// The names of a language model that is part of a multimodal one.
namespace headrace {

// What its tensors start with in Transformers' modules, and so in adapters.
inline constexpr const char* kModulePrefix = "model.language_model.";
// The same in checkpoints that follow LLaVA's.
inline constexpr const char* kLlavaPrefix = "language_model.model.";

// The same in SmolVLM.
inline constexpr const char* kSmolVlmPrefix = "model.text_model.";

// That of the head's tensor, where the others start with `prefix`.
std::string head_name_for(const std::string& prefix);

// A name of any spelling, as it is where the language model's start with `prefix`. The names of
// other parts stay as they are.
std::string respelled(const std::string& name, const std::string& prefix);

// Throws InputError if two names are then alike, as do the next two.
void rename_all(StoredTensors& tensors,
                const std::function<std::string(const std::string&)>& name_for);
// Gives a name that starts with one of the `others`, of which the first counts, this start instead.
void respell_start(StoredTensors& tensors, const std::vector<std::string>& others,
                   const std::string& start);
// Respells what follows `front` in each name.
void respell_all(StoredTensors& tensors, const std::string& prefix, const std::string& front = "");

}  // namespace headrace
