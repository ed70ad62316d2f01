#pragma once

#include "models/encoders/builder.h"

// An encoder maps a config and checkpoint names onto the shared blocks, as a family does.
namespace headrace {

// Each begins an encoder, and leaves its projector to the caller. `prefix` is that of its tensors.
EncoderBuilder begin_siglip(const Config& config, const std::string& prefix, Model& model);
EncoderBuilder begin_dinov2(const Config& given, const std::string& prefix, Model& model);
// Unless sound is `padded` to 30 s, it has only the rows that it fills.
EncoderBuilder begin_whisper(const Config& config, const std::string& prefix, bool padded,
                             Model& model);

// The towers of multimodal families, with their projectors, from the whole config.
void add_smolvlm_tower(const Config& config, Model& model);
void add_gemma3_tower(const Config& config, Model& model);
void add_gemma4_tower(const Config& config, Model& model);
void add_qwen3_5_tower(const Config& config, Model& model);

// Qwen's projector: a norm, and an MLP over each square of patches.
void add_merger(EncoderBuilder& builder, int64_t inner, int64_t hidden);

// A model that is an encoder alone.
void build_bert(const Config& config, Model& model);

// The key of config.json that `headrace compose` adds, and the version of that format.
inline constexpr const char* kComposedKey = "headrace_encoders";
inline constexpr int64_t kComposedVersion = 1;

// What the tensors of such an encoder start with, and those of its projector.
std::string composed_prefix(Modality modality);
std::string projector_prefix(Modality modality);
// Unless they are `wanted`, it only passes over their tensors.
void add_composed_encoders(const Config& config, bool wanted, Model& model);

// Once a model has all its encoders.
void add_splice(Model& model);

}  // namespace headrace
