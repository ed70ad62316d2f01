// The part of models/core/model.h that reads a config and a folder.

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "models/core/model.h"
#include "models/encoders/encoders.h"
#include "models/families/families.h"
#include "models/loading/multimodal.h"
#include "models/loading/prequantised.h"
#include "ops/linear/quantised.h"

namespace headrace {
namespace {

struct Family {
  const char* model_type;
  void (*build)(const Config&, Model&);
  // Of a multimodal type: what its checkpoints have before the language model's names. That model's
  // config is text_config, and alone its type ends in _text.
  const char* text_prefix = nullptr;
  // Adds its tower, from the whole config.
  void (*add_encoders)(const Config&, Model&) = nullptr;
  // Of the architectures that it stands for, beside those that end in Model.
  const char* class_ending = "ForCausalLM";
};

constexpr std::array kFamilies = {
    Family{"llama", build_llama},
    Family{"mistral", build_mistral},
    Family{"mixtral", build_mixtral},
    Family{"qwen2", build_qwen2},
    Family{"qwen3", build_qwen3},
    Family{"qwen3_moe", build_qwen3_moe},
    Family{"qwen3_5", build_qwen3_5, kModulePrefix, add_qwen3_5_tower},
    Family{"qwen3_5_moe", build_qwen3_5_moe, kModulePrefix, add_qwen3_5_tower},
    Family{"gemma3", build_gemma3, kLlavaPrefix, add_gemma3_tower},
    Family{"gemma4", build_gemma4, kModulePrefix, add_gemma4_tower},
    Family{"gemma4_unified", build_gemma4_unified, kModulePrefix},
    Family{"gpt2", build_gpt2},
    Family{"gpt_oss", build_gpt_oss},
    Family{"idefics3", build_smolvlm, kSmolVlmPrefix, add_smolvlm_tower},
    Family{"smolvlm", build_smolvlm, kSmolVlmPrefix, add_smolvlm_tower},
    Family{.model_type = "whisper",
           .build = build_whisper,
           .class_ending = "ForConditionalGeneration"},
    Family{.model_type = "bert", .build = build_bert, .class_ending = "ForMaskedLM"},
    Family{.model_type = "roberta", .build = build_bert, .class_ending = "ForMaskedLM"},
    Family{.model_type = "xlm-roberta", .build = build_bert, .class_ending = "ForMaskedLM"},
};

const Family& find_family(const Config& config) {
  std::vector<std::string> types;
  const std::string type = config.text("model_type", "");
  for (const Family& family : kFamilies) {
    types.emplace_back(family.model_type);
    if (type == types.back() || (family.text_prefix != nullptr && type == types.back() + "_text")) {
      return family;
    }
  }
  config.reject("model_type", fmt::format("Supported: {}.", fmt::join(types, ", ")));
}

// Takes a parameter's tensor out of `tensors`.
StoredTensor take_tensor(const Model& model, const Parameter& parameter, StoredTensors& tensors,
                         const std::string& source) {
  auto found = tensors.extract(parameter.name);
  if (!found && parameter.name.starts_with(model.name_prefix)) {
    found = tensors.extract(parameter.name.substr(model.name_prefix.size()));
  }
  if (parameter.name == model.tied_to_head) {
    // A tied pair may be saved under either name, or under both.
    const std::string head_name = head_name_for(model.text_prefix);
    auto twin = tensors.extract(head_name);
    if (found && twin && !same_contents(found.mapped(), twin.mapped())) {
      refuse(
          "{}: {} differs from {}, but config.json ties them\n  Set \"tie_word_embeddings\" to "
          "false.",
          source, head_name, parameter.name);
    }
    if (!found) found = std::move(twin);
  }
  if (!found) {
    refuse("{}: tensor \"{}\" is missing, though config.json implies it", source, parameter.name);
  }
  check_source(parameter, found.mapped());
  return std::move(found.mapped());
}

// After the embedding, the first third of the blocks is early. The last two are of the last layer.
void mark_delicate(Model& model) {
  const auto blocks = std::span(model.blocks).subspan(model.first_text_stage());
  for (size_t i = 0; i < blocks.size(); ++i) {
    for (const ParameterId id :
         blocks[i]->delicate(3 * i < blocks.size() + 2 || i + 2 >= blocks.size())) {
      model.parameters[id].is_delicate = true;
    }
  }
}

void choose_format(const Config& config, std::optional<WeightFormat> wanted, Model& model) {
  mark_delicate(model);
  model.format = wanted.value_or(WeightFormat::kPlain);
  model.is_stored_quantised = config.has(kQuantisedKey);
  if (model.is_stored_quantised) {
    const Config stored = config.object(kQuantisedKey);
    if (stored.count("version") > kQuantisedVersion) {
      stored.reject("version", "A later Headrace wrote this model. Upgrade to read it.");
    }
    const std::vector<WeightFormat> formats = formats_in({Storage::kSlabs});
    std::vector<std::string> names(formats.size());
    std::ranges::transform(formats, names.begin(), [](WeightFormat own) { return name_of(own); });
    model.format =
        formats[std::ranges::find(names, stored.choice("format", names)) - names.begin()];
    if (wanted.value_or(model.format) != model.format) {
      stored.reject("format", "Leave out --weights, or give the model that it was made from.");
    }
  }
  for (Parameter& parameter : model.parameters) {
    if (!parameter.may_be_quantised || parameter.is_quantised()) continue;
    parameter.format = model.format_for(parameter);
    parameter.is_stored_quantised = model.is_stored_quantised;
  }
}

// A quantised folder has a tensor for each parameter, under its label.
StoredTensor take_by_label(const Parameter& parameter, StoredTensors& tensors,
                           const std::string& source) {
  auto found = tensors.extract(parameter.label());
  if (!found) {
    refuse("{}: tensor \"{}\" is missing, though config.json implies it", source,
           parameter.label());
  }
  const StoredTensor& tensor = found.mapped();
  const bool fits = parameter.is_quantised()
                        ? tensor.type_name == "U8" && tensor.bytes == parameter.stored_bytes()
                        : tensor.dtype && (tensor.shape == parameter.shape ||
                                           tensor.shape == parameter.file_shape);
  if (!fits) {
    refuse("{}: tensor \"{}\" is {} {}, but config.json implies {} in {}", tensor.file->name(),
           parameter.label(), tensor.type_name, tensor.shape, parameter.shape,
           parameter.is_quantised() ? name_of(parameter.format) : "floats");
  }
  return std::move(found.mapped());
}

// Those whose towers are an addition to a language model that is used alone too.
bool has_optional_encoders(const Config& config) {
  const Family& family = find_family(config);
  return family.add_encoders != nullptr && family.build != build_smolvlm &&
         !config.has(kComposedKey);
}

Model build_whole(const Config& config, std::optional<WeightFormat> format, bool encoders) {
  const Family& family = find_family(config);
  Model model;
  model.family = config.text("model_type", "");
  model.is_multimodal = family.text_prefix != nullptr && model.family == family.model_type;
  for (const std::string& name : config.strings("architectures")) {
    if (!name.ends_with(family.class_ending) && !name.ends_with("Model") &&
        !(model.is_multimodal && name.ends_with("ForConditionalGeneration"))) {
      config.reject("architectures",
                    fmt::format("Only the classes that end in {} or Model are supported.",
                                family.class_ending));
    }
  }
  if (model.is_multimodal) model.text_prefix = family.text_prefix;
  if (family.text_prefix != nullptr) {
    model.respellings.emplace_back(
        [prefix = model.text_prefix](StoredTensors& tensors) { respell_all(tensors, prefix); });
  }
  const std::string tied = "tie_word_embeddings";
  family.build(
      model.is_multimodal ? config.object("text_config").with_alias(tied, tied, &config) : config,
      model);
  const std::string key = "quantization_config";
  const Config holder =
      model.is_multimodal && !config.has(key) ? config.object("text_config") : config;
  if (holder.has(key) && !model.has_quantised()) apply_prequantised(holder, model);
  model.has_optional_encoders = has_optional_encoders(config);
  add_composed_encoders(config, encoders, model);
  if (encoders && model.is_multimodal && family.add_encoders != nullptr &&
      find_encoder(model.encoders, Modality::kImage) == nullptr) {
    family.add_encoders(config, model);
  }
  add_splice(model);
  choose_format(config, format, model);
  return model;
}

// A tower that is missing or not implemented must not keep text from working.
template <class Make>
Model or_text_alone(const Config& config, bool encoders, const Make& make) {
  if (!encoders || !has_optional_encoders(config)) return make(encoders);
  try {
    return make(true);
  } catch (const InputError& error) {
    Model model = make(false);
    model.media_refusal = error.what();
    return model;
  }
}

}  // namespace

Model build_model(const Config& config, std::optional<WeightFormat> format, bool encoders) {
  return or_text_alone(config, encoders,
                       [&](bool with) { return build_whole(config, format, with); });
}

void check_source(const Parameter& parameter, const StoredTensor& source) {
  if (parameter.is_stored_quantised ? source.type_name != "U8" : !source.dtype) {
    refuse("{}: tensor \"{}\" has type {}\n  Supported: {}.", source.file->name(), parameter.name,
           source.type_name, parameter.is_stored_quantised ? "U8" : "BF16, F16, F32");
  }
  if (source.shape != parameter.tensor_shape()) {
    refuse("{}: tensor \"{}\" has shape {}, but config.json implies {}", source.file->name(),
           parameter.name, source.shape, parameter.tensor_shape());
  }
}

void attach_weights(Model& model, StoredTensors tensors, const std::string& source) {
  if (!model.encoders.empty()) model.stored = tensors;
  for (const auto& respell : model.respellings) respell(tensors);
  attach_prequantised(model, tensors, source);
  StoredTensor whole;
  for (Parameter& parameter : model.parameters) {
    if (parameter.source.file != nullptr) continue;  // It is pre-quantised, or borrowed.
    if (model.is_stored_quantised) {
      parameter.source = take_by_label(parameter, tensors, source);
      continue;
    }
    if (parameter.first_row == 0) whole = take_tensor(model, parameter, tensors, source);
    const int64_t row_bytes = whole.bytes / parameter.tensor_rows;
    parameter.source = whole;
    parameter.source.offset += parameter.first_row * row_bytes;
    parameter.source.bytes = parameter.shape[0] * row_bytes;
    parameter.source.shape = parameter.shape;
  }
  for (const auto& [name, tensor] : tensors) {
    const auto matches = [&](const std::string& suffix) { return name.ends_with(suffix); };
    const auto starts = [&](const std::string& prefix) { return name.starts_with(prefix); };
    if ((model.is_multimodal && !starts(model.text_prefix)) ||
        std::ranges::any_of(model.unused_prefixes, starts)) {
      model.unused[name] = tensor;
    } else if (std::ranges::none_of(model.ignored_suffixes, matches)) {
      refuse("{}: tensor \"{}\" has no place in the model that config.json describes",
             tensor.file->name(), name);
    }
  }
}

Model open_model(const std::filesystem::path& folder, std::optional<WeightFormat> format,
                 bool encoders) {
  const Config config = Config::read(folder / "config.json");
  return or_text_alone(config, encoders, [&](bool with) {
    Model model = build_whole(config, format, with);
    attach_weights(model, read_safetensors_folder(folder), folder);
    return model;
  });
}

}  // namespace headrace
