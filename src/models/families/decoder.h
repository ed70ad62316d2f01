#pragma once

#include "models/blocks/attention_block.h"
#include "models/blocks/embedding_block.h"
#include "models/blocks/expert_block.h"
#include "models/core/model.h"

namespace headrace {

inline constexpr int64_t kMaxLayers = 1024;
inline constexpr int64_t kMaxWidth = int64_t{1} << 18;

// Whether each layer is full_attention, and not of the `other` type. Without layer_types, every
// period's last is.
std::vector<bool> full_layers(const Config& config, const std::string& other, int64_t period);

// Reads the keys and makes the names that most families took over from Llama. Parameters are added
// in the order of the calls, and a run's checkpoints depend on that order.
class Decoder {
 public:
  struct Biases {
    bool in = false;
    bool out = false;
  };

  // The config and the model must outlive it.
  Decoder(const Config& config, Model& model, NormForm form);

  NormForm form() const { return form_; }
  int64_t layers() const { return layers_; }
  int64_t max_positions() const { return config_.count("max_position_embeddings"); }
  // Checks them. `layer` may override the config's num_key_value_heads and head_dim.
  CacheShape heads(const Config& layer) const;

  // Those that follow name the parameters of this layer.
  void enter(int64_t layer);
  const std::string& prefix() const { return prefix_; }
  AffineIds norm(const std::string& name) { return norm(name, model_.hidden); }
  AffineIds norm(const std::string& name, int64_t width);
  Projection project(const std::string& name, int64_t out, int64_t in, bool bias = false);
  // It has no projections yet.
  ResidualFrame frame(const char* kind, AffineIds norm) const;
  // With input_layernorm, and the projections of self_attn that the spec calls for.
  ResidualFrame attention(const AttentionBlock::Spec& spec, Biases biases);
  void add_head_norms(AttentionBlock::Spec& spec);
  // With the gate_proj, up_proj and down_proj of a module.
  ResidualFrame mlp(const std::string& module, AffineIds norm, int64_t inner, bool bias = false);
  // It has no router and no experts yet.
  ExpertBlock::Spec experts(AffineIds norm) const;

  EmbeddingBlock::Spec embedding(int64_t tile_rows);
  // Starts an MTP head of `target`. Its projection and its norms are named, and those may be empty.
  void add_mtp_input(const Model& target, const Tiles& embedding, float scale,
                     const std::string& projection, const std::array<std::string, 2>& norms = {});
  // `cap` is as for a Head.
  void add_head(float cap = 0);

  template <class Kind, class... Args>
  void add(Args&&... args) {
    model_.blocks.push_back(std::make_unique<Kind>(std::forward<Args>(args)...));
  }

 private:
  const Config& config_;
  Model& model_;
  NormForm form_;
  int64_t layers_;
  int64_t layer_ = 0;
  std::string prefix_;
  Tiles tokens_;
};

}  // namespace headrace
