#pragma once

#include <cstring>

#include "models/adapters/tuning.h"
#include "support/serving.h"
#include "support/session.h"

namespace headrace {

// Between them they use every encoder's blocks, and each way of joining one.
inline constexpr std::array kMediaConfigs = {
    R"({"model_type": "gemma3", "mm_tokens_per_image": 9,
        "text_config": {"vocab_size": 301, "hidden_size": 38, "intermediate_size": 150, "head_dim": 16,
          "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
          "sliding_window": 5, "sliding_window_pattern": 2},
        "vision_config": {"hidden_size": 48, "intermediate_size": 50, "num_hidden_layers": 2,
          "num_attention_heads": 3, "image_size": 24, "patch_size": 4}})",
    R"({"model_type": "gemma4",
        "text_config": {"vocab_size": 301, "hidden_size": 38, "intermediate_size": 150, "head_dim": 10,
          "num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1, "global_head_dim": 18,
          "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
          "num_kv_shared_layers": 2, "sliding_window": 7, "use_bidirectional_attention": "vision",
          "hidden_size_per_layer_input": 7, "vocab_size_per_layer_input": 301},
        "vision_config": {"hidden_size": 26, "intermediate_size": 50, "num_hidden_layers": 1, "head_dim": 8,
          "num_attention_heads": 2, "num_key_value_heads": 1, "patch_size": 4, "pooling_kernel_size": 2,
          "position_embedding_size": 40, "use_clipped_linears": true, "standardize": true}})",
    R"({"model_type": "qwen3_5",
        "text_config": {"vocab_size": 301, "hidden_size": 38, "intermediate_size": 150, "head_dim": 32,
          "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "full_attention_interval": 2,
          "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 21, "linear_value_head_dim": 35},
        "vision_config": {"hidden_size": 24, "intermediate_size": 50, "depth": 1, "num_heads": 2, "patch_size": 4,
          "num_position_embeddings": 25, "out_hidden_size": 38}})",
    R"({"model_type": "gpt2", "vocab_size": 301, "n_embd": 57, "n_head": 3, "n_layer": 2,
        "headrace_encoders": {"version": 1,
          "image": {"encoder": {"model_type": "dinov2", "hidden_size": 22, "num_hidden_layers": 1,
            "num_attention_heads": 2, "image_size": 20, "patch_size": 4}},
          "audio": {"projector_layers": 1, "encoder": {"model_type": "whisper", "d_model": 20, "encoder_layers": 1,
            "encoder_attention_heads": 2, "encoder_ffn_dim": 30, "max_source_positions": 45}}}})",
    R"({"model_type": "whisper", "vocab_size": 301, "d_model": 32, "max_source_positions": 45,
        "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 50,
        "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 150})",
};

// Its size and its content follow from its number. It has at most 12 tokens at the `scale` of 1.
inline Medium random_medium(const Model& model, int64_t number, int64_t scale = 1) {
  Dice dice(number);
  const Encoder& encoder = model.encoders[number % model.encoders.size()];
  const Geometry& geometry = encoder.geometry;
  const auto side = [&] {
    return geometry.size > 0 ? geometry.size : geometry.multiple * scale * dice.between(1, 3);
  };
  const bool is_image = encoder.modality == Modality::kImage;
  Medium medium{{encoder.modality, is_image ? side() : 1,
                 is_image ? side() : dice.between(1, geometry.max_rows * geometry.patch)}};
  medium.number = number;
  std::memcpy(medium.digest.data(), &number, sizeof number);
  std::string content = dice.bytes(medium.content_bytes());
  for (int64_t i = 0; !is_image && i < medium.width; ++i) {
    const auto sample = static_cast<float>(dice.between(-1000, 1000)) * 1e-3F;
    std::memcpy(&content[4 * i], &sample, sizeof sample);
  }
  medium.content = std::make_shared<const std::string>(std::move(content));
  encoder.measure(medium);
  return medium;
}

// As many as fit before the last two of so many tokens, of which some recur.
inline std::vector<Medium> random_media(const Model& model, int64_t length, Dice& dice,
                                        int64_t scale = 1) {
  if (model.attended_encoder() != nullptr) return {random_medium(model, dice.between(0, 5))};
  std::vector<Medium> media;
  for (int64_t token = dice.between(0, 30);;
       token = media.back().end_token() + dice.between(0, 30)) {
    Medium medium = random_medium(model, dice.between(0, 5), scale);
    medium.first_token = token;
    if (medium.end_token() + 2 > length) return media;
    media.push_back(std::move(medium));
  }
}

inline Batch random_media_batch(const Model& model, uint64_t seed, int64_t length = 0,
                                int64_t scale = 1) {
  Dice dice(seed);
  Batch batch = random_batch(seed, length);
  for (Example& example : batch) {
    example.media = random_media(model, std::ssize(example.ids), dice, scale);
    for (const Medium& own : example.media) {
      std::fill_n(example.labels.begin() + own.first_token, own.tokens, kIgnoredLabel);
    }
  }
  return batch;
}

inline Request random_media_request(const Model& model, uint64_t seed, int64_t length) {
  Dice dice(seed);
  Request request = random_request(seed, length);
  request.media = random_media(model, length, dice);
  return request;
}

// The tightest that takes this batch.
inline StepShape shape_for(const Model& model, const Batch& batch, DType precision,
                           int64_t chunk_tokens) {
  const TempFolder scratch;
  Dataset data(scratch.path(), model.vocabulary);
  data.take_media(model.encoders);
  for (const Example& example : batch) data.append(example);
  return {.format = {precision},
          .step_tokens = data.shape().tokens,
          .longest_example = data.shape().longest,
          .chunk_tokens = chunk_tokens,
          .rows = row_shares({.data = data.shape()})};
}

inline Model tuned(const TempFolder& folder, Tuning tuning) {
  Model model = open_model(folder.path());
  if (model.attended_encoder() != nullptr) {
    if (tuning.projector != Treatment::kFrozen && tuning.llm == Treatment::kFrozen) {
      tuning.encoder = tuning.projector;
    }
    tuning.projector = Treatment::kFrozen;
  }
  LoraOptions lora;
  if (tuning.llm == Treatment::kAdapted) lora.rank = 3;
  apply_tuning(model, tuning, lora, 0);
  return model;
}

inline constexpr Tuning kAllTrained{Treatment::kTrained, Treatment::kTrained, Treatment::kTrained};
inline constexpr Tuning kProjectorAlone{.projector = Treatment::kTrained};
inline constexpr std::array kTunings = {
    kAllTrained, kProjectorAlone, Tuning{.llm = Treatment::kTrained},
    Tuning{Treatment::kAdapted, Treatment::kTrained, Treatment::kAdapted}};

class MediaModels : public testing::TestWithParam<const char*> {
 protected:
  TempFolder folder_;
  Model model_ = make_tiny_model(GetParam(), folder_);
};

inline std::string media_family(const testing::TestParamInfo<const char*>& config) {
  return build_model(Config::parse(config.param, "config")).family;
}

}  // namespace headrace
