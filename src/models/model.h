#pragma once

#include <filesystem>
#include <memory>

#include "io/safetensors.h"
#include "models/config.h"
#include "models/head.h"

namespace headrace {

struct Parameter {
  std::string name;  // As Transformers saves it.
  Shape shape;
  bool transposed = false;  // A projection stored as [in, out].
  StoredTensor source;      // Set by attach_weights.

  int64_t size() const { return element_count(shape); }
};

// The shape of a model: its parameters, and the stages that use them. It holds no tensors.
struct Model {
  std::string family;  // config.json's model_type.
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t max_positions = 0;
  Rope rope;
  std::vector<Parameter> parameters;
  std::vector<std::unique_ptr<const Block>> blocks;
  std::unique_ptr<const Head> head;

  // Checkpoints of the base model leave this out of their names.
  std::string name_prefix;
  // Endings of the names of constants that some checkpoints carry.
  std::vector<std::string> ignored_suffixes;
  // The parameter that is also lm_head.weight, if one is.
  ParameterId tied_to_head = kNoParameter;
  // Where training departs from the config, for the user to read.
  std::vector<std::string> notes;

  // The blocks, and then the head.
  int32_t stage_count() const { return static_cast<int32_t>(blocks.size()) + 1; }
  const Stage& stage(int32_t index) const;
  int64_t parameter_count() const;

  // For the families' builders.
  ParameterId add_parameter(std::string name, Shape shape, bool transposed = false);
  // Adds NAME.weight, and NAME.bias unless `bias_size` is 0.
  AffineIds add_affine(const std::string& name, Shape shape, int64_t bias_size = 0,
                       bool transposed = false);
  void add_head(AffineIds norm, float epsilon, ParameterId embedding, bool tied);
  void note_dropout(const Config& config, const std::vector<std::string>& keys, double fallback);
};

// Throws InputError for a family or a setting that is not implemented.
Model build_model(const Config& config);

// Finds every parameter among a checkpoint's tensors. Throws InputError if one is missing or has
// another shape or an unsupported type, or if tensors are left over.
void attach_weights(Model& model, StoredTensors tensors, const std::string& source);

// Both of the above, for a Hugging Face folder.
Model open_model(const std::filesystem::path& folder);

}  // namespace headrace
