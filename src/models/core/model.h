#pragma once

#include <filesystem>
#include <memory>

#include "models/adapters/adapter.h"
#include "models/blocks/head.h"
#include "models/core/config.h"
#include "models/core/parameter.h"

namespace headrace {

// What a head for multi-token prediction (MTP) has beside the stages of a model. A row of it takes
// a token and the state that the token was drawn from, and yields a state in its turn.
struct MtpHead {
  BypassId state = 0;
  // It keeps no keys, and attends to those of its model's last layers.
  bool reads_models_cache = false;
  // If there are any, only the tokens of the `top_clusters` best may be drawn. The scores of the
  // clusters follow the state.
  int64_t clusters = 0;
  int64_t top_clusters = 0;
  std::vector<int64_t> clustered_tokens;
};

// The shape of a model: its parameters, and the stages that use them. It holds no tensors.
struct Model {
  std::string family;  // config.json's model_type.
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t max_positions = 0;
  Json settings;  // What a Llama-like family made of its config, for the GGUF export.
  std::vector<Rope> ropes;
  std::vector<RowForm> bypasses;
  std::vector<Parameter> parameters;
  std::vector<std::unique_ptr<const Block>> blocks;
  std::unique_ptr<const Head> head;  // A model that only embeds has none.
  // Their stages come first, and their parameters after the language model's.
  std::vector<Encoder> encoders;
  // It is a language model that also has towers, which it can do without.
  bool has_optional_encoders = false;
  bool is_composed = false;
  std::string media_refusal;        // Why it has none, though its config does.
  std::optional<int32_t> media_id;  // What is looked up for the tokens that features replace.
  Tiles embedding;                  // The table that turns tokens into hidden vectors.
  std::vector<Adapter> adapters;    // Their parameters follow the model's own.
  std::optional<MtpHead> mtp;       // If it is such a head.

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
  // With encoders: all tensors, under the names that its files have.
  StoredTensors stored;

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
  int32_t stage_count() const { return static_cast<int32_t>(blocks.size()) + (head ? 1 : 0); }
  const Stage& stage(int32_t index) const;
  int32_t first_text_stage() const { return encoders.empty() ? 0 : encoders.back().end_stage; }
  // Null for a stage of the language model.
  const Encoder* encoder_of(int32_t stage) const;
  RowForm output_of(int32_t stage) const;
  // A stage without an input has the rows of its output.
  RowForm input_of(int32_t index) const {
    return output_of(stage(index).has_input() ? index - 1 : index);
  }
  // The encoder that it has cross-attention to, or null.
  const Encoder* attended_encoder() const;
  // The last that keeps anything of a token for later ones.
  int32_t last_mixing_stage() const;
  // Those that are not frozen. An adapter freezes all of the model's own.
  std::vector<ParameterId> trained_ids() const;
  std::vector<Parameter> trained() const;
  std::span<const Parameter> own() const {
    return std::span(parameters)
        .first(adapters.empty() ? parameters.size() : adapters[0].first_parameter);
  }
  int64_t parameter_count() const { return count_values(own()); }
  // Without the experts that a token does not go to.
  int64_t active_parameter_count() const;
  bool has_experts() const {
    return std::ranges::any_of(blocks,
                               [](const auto& block) { return block->router().has_value(); });
  }
  bool has_quantised() const { return std::ranges::any_of(parameters, &Parameter::is_quantised); }
  // The tensors that an export has beside the trained parameters, as they are.
  StoredTensors unused_in_export() const;
  StoredTensors unused_in_checkpoint() const {
    return exports_frozen_model() ? StoredTensors() : unused_in_export();
  }
  // Whether an export has a frozen language model, which is too large for each checkpoint.
  bool exports_frozen_model() const {
    return adapters.empty() && parameters.at(0).is_frozen && !stored.empty();
  }
  // Of a parameter that no pre-quantised checkpoint has given a format.
  WeightFormat format_for(const Parameter& parameter) const;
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
  // A copy of another model's table, from the same files.
  Tiles borrow_table(const Model& owner, Tiles table);
  // Returns its index. Equal ones are kept once.
  size_t add_rope(Rope rope);
  BypassId add_bypass(int64_t width, RowKind rows = RowKind::kTokens);
  void note_dropout(const Config& config, const std::vector<std::string>& keys, double fallback);
};

// The key of config.json that marks a quantised folder, and the version of that format.
inline constexpr const char* kQuantisedKey = "headrace_weights";
inline constexpr int64_t kQuantisedVersion = 1;

// `format` is that of its matrices, and by default that of its files. Throws InputError for a
// family or a setting that is not implemented, or if the files are quantised in another format.
// Without `encoders`, it is the language model alone, if that can be.
Model build_model(const Config& config, std::optional<WeightFormat> format = std::nullopt,
                  bool encoders = true);

// Throws InputError unless the tensor has the parameter's shape, and a type that we read.
void check_source(const Parameter& parameter, const StoredTensor& source);

// Finds every parameter among a checkpoint's tensors. Throws InputError if one is missing or has
// another shape or an unsupported type, or if tensors are left over.
void attach_weights(Model& model, StoredTensors tensors, const std::string& source);

// Both of the above, for a Hugging Face folder. Optional encoders that it lacks are left out.
Model open_model(const std::filesystem::path& folder,
                 std::optional<WeightFormat> format = std::nullopt, bool encoders = true);

}  // namespace headrace
