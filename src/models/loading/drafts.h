#pragma once

#include "models/core/model.h"

// The models that draft tokens for a target. Each is in as few bits as its guesses can bear, except
// in fp32, where quantised weights are slow. Without a folder of weights, they are shapes alone.
namespace headrace {

// Where a model is read from.
struct ModelFiles {
  std::filesystem::path config;
  std::optional<std::filesystem::path> weights;
};

// A smaller language model, or a Gemma 4 assistant. Throws InputError if it cannot draft for the
// target.
Model open_draft(const ModelFiles& files, const Model& target, DType precision);

// The MTP head in the target's own files, if they have one.
std::optional<Model> open_mtp_head(const ModelFiles& files, const Model& target, DType precision);

// The target's language model with every matrix in four bits, unless its files are quantised.
std::optional<Model> open_low_bit_copy(const ModelFiles& files, const Model& target);

}  // namespace headrace
