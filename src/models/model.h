#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "io/safetensors.h"
#include "models/adapter.h"
#include "models/config.h"
#include "models/head.h"

namespace headrace {

// A tensor of the checkpoint, or one tile of it, or one of the experts that are stacked in it.
struct Parameter {
  std::string name;  // As Transformers saves the tensor.
  Shape shape;
  bool transposed = false;  // A projection stored as [in, out].
  int64_t first_row = 0;
  int64_t tensor_rows = 0;
  StoredTensor source;  // Of these rows alone. Set by attach_weights.
  // For one that no file holds: fills in its starting values, from the given one on.
  std::function<void(int64_t, std::span<float>)> initialise;
  // The tensor has one more dimension, in front. The rows are counted through both.
  bool stacked = false;

  // A plan for a config alone takes the usual type.
  DType stored_type() const {
    return initialise ? DType::kF32 : source.dtype.value_or(DType::kBF16);
  }
  int64_t size() const { return element_count(shape); }
  // The tensor's values before these.
  int64_t first_value() const { return first_row * (size() / shape[0]); }
  Shape tensor_shape() const;
  // The name, and for a tile its rows.
  std::string label() const;
};

int64_t count_values(std::span<const Parameter> parameters);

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
  std::vector<Adapter> adapters;  // Their parameters follow the model's own.

  // Checkpoints of the base model leave this out of their names.
  std::string name_prefix;
  // Endings of the names of constants that some checkpoints carry.
  std::vector<std::string> ignored_suffixes;
  // Each turns another layout that checkpoints come in into the names above.
  std::vector<std::function<void(StoredTensors&)>> respellings;
  // The tensor that is also lm_head.weight, if one is.
  std::string tied_to_head;
  // Where training departs from the config, for the user to read.
  std::vector<std::string> notes;

  // The blocks, and then the head.
  int32_t stage_count() const { return static_cast<int32_t>(blocks.size()) + 1; }
  const Stage& stage(int32_t index) const;
  // With adapters, all of the model's own parameters are frozen. Else none is.
  ParameterId frozen_count() const { return adapters.empty() ? 0 : adapters[0].first_parameter; }
  std::span<const Parameter> trained() const {
    return std::span(parameters).subspan(frozen_count());
  }
  std::span<const Parameter> own() const {
    return std::span(parameters).first(adapters.empty() ? parameters.size() : frozen_count());
  }
  int64_t parameter_count() const { return count_values(own()); }
  // Without the experts that a token does not go to.
  int64_t active_parameter_count() const;
  // The largest, or 0 without an adapter.
  int64_t adapter_rank() const;
  // These, and then what the adapters add to them.
  std::vector<ParameterId> with_adapters(std::vector<ParameterId> ids) const;

  // For the families' builders.
  ParameterId add_parameter(std::string name, Shape shape, bool transposed = false);
  // Adds NAME.weight, and NAME.bias unless `bias_size` is 0.
  AffineIds add_affine(const std::string& name, Shape shape, int64_t bias_size = 0,
                       bool transposed = false);
  // A tensor of [count, shape...], as a parameter for each.
  std::vector<ParameterId> add_stack(const std::string& name, int64_t count, const Shape& shape,
                                     bool transposed = false);
  // A tensor of [vocabulary, hidden], in tiles of at least `tile_rows`.
  Table add_table(const std::string& name, int64_t tile_rows);
  void add_head(AffineIds norm, float epsilon, const Table& embedding, bool tied);
  void note_dropout(const Config& config, const std::vector<std::string>& keys, double fallback);
};

// Throws InputError for a family or a setting that is not implemented.
Model build_model(const Config& config);

// Throws InputError unless the tensor has the parameter's shape, and a type that we read.
void check_source(const Parameter& parameter, const StoredTensor& source);

// Finds every parameter among a checkpoint's tensors. Throws InputError if one is missing or has
// another shape or an unsupported type, or if tensors are left over.
void attach_weights(Model& model, StoredTensors tensors, const std::string& source);

// Both of the above, for a Hugging Face folder.
Model open_model(const std::filesystem::path& folder);

}  // namespace headrace
