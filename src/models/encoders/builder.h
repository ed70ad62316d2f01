#pragma once

#include <memory>
#include <string>
#include <vector>

#include "models/blocks/autograd_block.h"
#include "models/blocks/media_input.h"
#include "models/families/decoder.h"
#include "ops/tape.h"

namespace headrace {

inline constexpr int64_t kMaxImageSide = 4096;  // Of an encoder that takes one size.

// The layers of a transformer without a mask. The names are those within a layer.
struct EncoderLayers {
  std::string prefix;  // Before a layer's number.
  int64_t count = 0;
  int64_t heads = 0;
  int64_t inner = 0;
  Activation activation = Activation::kExactGelu;
  float epsilon = 1e-5F;
  const char* attention_norm = "layer_norm1";
  std::vector<std::string> qkv = {"self_attn.q_proj", "self_attn.k_proj",
                                  "self_attn.v_proj"};  // Or one.
  const char* attention_out = "self_attn.out_proj";
  const char* mlp_norm = "layer_norm2";
  const char* mlp_in = "mlp.fc1";
  const char* mlp_out = "mlp.fc2";
  bool has_key_bias = true;
  bool has_norms_after = false;            // The residual sums, as in BERT.
  std::array<const char*, 2> scales = {};  // Of the two branches' columns, if they have any.
};

// Adds an encoder's parameters to a model, and at the end its stages. The model must outlive it.
class EncoderBuilder {
 public:
  using Input = AutogradBlock::Input;

  // The names of its parameters start with `prefix`.
  EncoderBuilder(Encoder encoder, std::string prefix, Model& model);

  Encoder& encoder() { return encoder_; }
  // Of the last stage's output.
  int64_t width() const { return encoder_.outputs.back().width; }
  // What follows is the projector, with another prefix. It makes a token of `merge` rows a side.
  void begin_projector(std::string prefix, int64_t merge);

  AffineIds linear(const std::string& name, int64_t out, int64_t in, bool bias = true);
  // Its weight is used as [shape[0], the rest].
  AffineIds convolution(const std::string& name, Shape shape);
  AffineIds layer_norm(const std::string& name, int64_t width) {
    return affine(name, {width}, width);
  }
  AffineIds rms_norm(const std::string& name, int64_t width) { return affine(name, {width}, 0); }
  // For tape::look_up, as [all but the last extent, the last].
  ParameterId table(const std::string& name, const Shape& shape);
  ParameterId parameter(const std::string& name, Shape shape, bool transposed = false);
  void make_constant(ParameterId id);
  // A scalar or a vector.
  ParameterId constant(const std::string& name, const Shape& shape);

  void add_input(int64_t mel_bins = 0, bool is_centred = false);
  void add_block(std::unique_ptr<const Block> block, int64_t width);
  // The first of the projector yields tokens.
  void add_stage(AutogradBlock::Spec spec, int64_t width);
  void add_norm(const std::string& name, float epsilon);
  void add_layers(const EncoderLayers& layers);
  // Returns the bypass of its features.
  BypassId finish();

 private:
  AffineIds affine(const std::string& name, Shape shape, int64_t bias_size);
  std::string stage_name(const std::string& own) const;
  ResidualFrame frame(const EncoderLayers& layers, int64_t layer, bool attends);

  Encoder encoder_;
  std::string prefix_;
  Model& model_;
  Part part_ = Part::kEncoder;
  std::vector<std::unique_ptr<const Block>> blocks_;
};

// "gelu", or its tanh form.
Activation read_gelu(const Config& config, const std::string& key, const std::string& fallback);
// Checks that they divide the width into heads of a size that attention takes.
int64_t read_heads(const Config& config, const std::string& key, int64_t fallback, int64_t width);
// Of the patches of an image: a frequency for each pair of `width` values, all along that axis.
Rope axial_rope(const Config& config, double theta, int64_t width, int64_t axis);

// For the functions of autograd stages.

std::vector<int64_t> counted(int64_t count);
// From a medium's rows, to a row for each square of `side` x `side`. Zeros fill the last ones.
Tensor join_squares(const Tensor& x, const Medium& medium, int64_t side);
// A convolution of three taps along the rows, with so many rows of zeros on their two sides.
Tensor convolve(const Tensor& x, const Affine& taps, int64_t width, int64_t stride,
                std::array<int64_t, 2> padding);

}  // namespace headrace
