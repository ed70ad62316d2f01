#pragma once

#include <filesystem>
#include <memory>

#include "models/adapters/adapter.h"
#include "models/blocks/head.h"
#include "models/core/config.h"
#include "models/core/parameter.h"

namespace headrace {

// The shape of a model: its parameters, and the stages that use them. It holds no tensors.
struct Model {
  std::string family;  // config.json's model_type.
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t max_positions = 0;
  Json settings;  // What a Llama-like family made of its config, for the GGUF export.
  std::vector<Rope> ropes;
  std::vector<int64_t> bypass_widths;
  std::vector<Parameter> parameters;
  std::vector<std::unique_ptr<const Block>> blocks;
  std::unique_ptr<const Head> head;
  Tiles embedding;                // The table that turns tokens into hidden vectors.
  std::vector<Adapter> adapters;  // Their parameters follow the model's own.

  // Of the parameters that may be quantised.
  WeightFormat format = WeightFormat::kPlain;
  bool is_stored_quantised = false;  // Its folder is one that `headrace quantize` wrote.
  // Of the matrices that are quantised in a pre-quantised checkpoint. `format` is then that of the
  // others.
  WeightFormat prequantised_format = WeightFormat::kPlain;
  Grouping prequantised_grouping;

  // What its tensors' names start with, but for the head's.
  std::string text_prefix = "model.";
  bool is_multimodal = false;  // It is the language model of one.
  // Starts of the names of tensors that it does not use. In a multimodal model, so is any other
  // than its own.
  std::vector<std::string> unused_prefixes;
  StoredTensors unused;  // Those tensors. An export has them as they are.

  // Checkpoints of the base model leave this out of their names.
  std::string name_prefix;
  // Endings of the names of constants that some checkpoints carry.
  std::vector<std::string> ignored_suffixes;
  // Each turns another layout that checkpoints come in into the names above.
  std::vector<std::function<void(StoredTensors&)>> respellings;
  // The tensor that is also the head's, if one is.
  std::string tied_to_head;
  // Where training departs from the config, for the user to read.
  std::vector<std::string> notes;

  // The blocks, and then the head.
  int32_t stage_count() const { return static_cast<int32_t>(blocks.size()) + 1; }
  const Stage& stage(int32_t index) const;
  // The last that keeps anything of a token for later ones.
  int32_t last_mixing_stage() const;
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
  bool has_experts() const {
    return std::ranges::any_of(blocks,
                               [](const auto& block) { return block->router().has_value(); });
  }
  bool has_quantised() const { return std::ranges::any_of(parameters, &Parameter::is_quantised); }
  // Those that go with the trained parameters. An adapter has none.
  StoredTensors unused_in_export() const { return adapters.empty() ? unused : StoredTensors(); }
  // Such as "bf16", "awq" or "awq+int8".
  std::string weights_name(DType precision) const;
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
  // A tensor of [vocabulary, width or else hidden], in tiles of at least `tile_rows`.
  Tiles add_table(const std::string& name, int64_t tile_rows, int64_t width = 0);
  void add_head(const Head::Spec& spec, const Tiles& looked_up, bool tied);
  // Returns its index. Equal ones are kept once.
  size_t add_rope(Rope rope);
  BypassId add_bypass(int64_t width);
  void note_dropout(const Config& config, const std::vector<std::string>& keys, double fallback);
};

// The key of config.json that marks a quantised folder, and the version of that format.
inline constexpr const char* kQuantisedKey = "headrace_weights";
inline constexpr int64_t kQuantisedVersion = 1;

// `format` is that of its matrices, and by default that of its files. Throws InputError for a
// family or a setting that is not implemented, or if the files are quantised in another format.
Model build_model(const Config& config, std::optional<WeightFormat> format = std::nullopt);

// Throws InputError unless the tensor has the parameter's shape, and a type that we read.
void check_source(const Parameter& parameter, const StoredTensor& source);

// Finds every parameter among a checkpoint's tensors. Throws InputError if one is missing or has
// another shape or an unsupported type, or if tensors are left over.
void attach_weights(Model& model, StoredTensors tensors, const std::string& source);

// Both of the above, for a Hugging Face folder.
Model open_model(const std::filesystem::path& folder,
                 std::optional<WeightFormat> format = std::nullopt);

}  // namespace headrace
