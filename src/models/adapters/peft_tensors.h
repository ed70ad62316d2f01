#pragma once

#include "models/core/model.h"

// An adapter's file, and the tensors that PEFT saves in it though they change nothing.
namespace headrace {

inline constexpr const char* kReplacementsName = "token_adapter.trainable_tokens_delta";

// Throws InputError if the folder has no such file, or a pickle in its place.
StoredTensors read_adapter_tensors(const std::filesystem::path& folder);

// PEFT also adapts the other parts of a multimodal model, which training on text leaves at zero.
void drop_idle_changes(StoredTensors& tensors);

// PEFT may save the embedding and the head whole, and loads them over the model's. This reads such
// copies, and throws InputError if one differs. A model without files is taken to agree.
// `tensors` are those that the model's last adapter has left over.
void drop_table_copies(const Model& model, StoredTensors& tensors);

}  // namespace headrace
