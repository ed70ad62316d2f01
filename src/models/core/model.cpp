#include "models/core/model.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"
#include "models/families/families.h"
#include "models/loading/multimodal.h"
#include "models/loading/prequantised.h"
#include "ops/linear/quantised.h"

namespace headrace {
namespace {

// Each tile is a sweep over the step's hidden vectors, which may be on disk.
constexpr int64_t kMaxTiles = 32;

struct Family {
  const char* model_type;
  void (*build)(const Config&, Model&);
  // Of a multimodal type: what its checkpoints have before the language model's names. That model's
  // config is text_config, and alone its type ends in _text.
  const char* text_prefix = nullptr;
};

constexpr std::array kFamilies = {
    Family{"llama", build_llama},
    Family{"mistral", build_mistral},
    Family{"mixtral", build_mixtral},
    Family{"qwen2", build_qwen2},
    Family{"qwen3", build_qwen3},
    Family{"qwen3_moe", build_qwen3_moe},
    Family{"qwen3_5", build_qwen3_5, kModulePrefix},
    Family{"qwen3_5_moe", build_qwen3_5_moe, kModulePrefix},
    Family{"gemma3", build_gemma3, kLlavaPrefix},
    Family{"gemma4", build_gemma4, kModulePrefix},
    Family{"gemma4_unified", build_gemma4_unified, kModulePrefix},
    Family{"gpt2", build_gpt2},
    Family{"gpt_oss", build_gpt_oss},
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

void choose_format(const Config& config, std::optional<WeightFormat> wanted, Model& model) {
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
    parameter.format = model.format;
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
                        : tensor.dtype && tensor.shape == parameter.shape;
  if (!fits) {
    refuse("{}: tensor \"{}\" is {} {}, but config.json implies {} in {}", tensor.file->name(),
           parameter.label(), tensor.type_name, tensor.shape, parameter.shape,
           parameter.is_quantised() ? name_of(parameter.format) : "floats");
  }
  return std::move(found.mapped());
}

}  // namespace

const Stage& Model::stage(int32_t index) const {
  if (index == std::ssize(blocks)) return *head;
  return *blocks.at(index);
}

int32_t Model::last_mixing_stage() const {
  auto last = static_cast<int32_t>(blocks.size()) - 1;
  while (blocks[last]->is_row_wise() || blocks[last]->borrows_cache()) --last;
  return last;
}

int64_t Model::active_parameter_count() const {
  int64_t count = parameter_count();
  for (const std::unique_ptr<const Block>& block : blocks) {
    const RouterShape shape = block->router().value_or(RouterShape());
    for (const ParameterId id : block->expert_parameters(0)) {
      count -= count_values({&parameters[id], 1}) * (shape.experts - shape.chosen);
    }
  }
  return count;
}

std::string Model::weights_name(DType precision) const {
  if (prequantised_format == WeightFormat::kPlain) return name_of(format, precision);
  if (format == WeightFormat::kPlain) return name_of(prequantised_format);
  return fmt::format("{}+{}", name_of(prequantised_format), name_of(format));
}

int64_t Model::adapter_rank() const {
  int64_t rank = adapters.empty() ? 0 : 1;
  for (const Adapter& adapter : adapters) rank = std::max(rank, adapter.rank);
  return rank;
}

std::vector<ParameterId> Model::with_adapters(std::vector<ParameterId> ids) const {
  const size_t count = ids.size();
  for (const Adapter& adapter : adapters) {
    for (size_t i = 0; i < count; ++i) {
      const auto found = adapter.changes.find(ids[i]);
      if (found == adapter.changes.end()) continue;
      for (const ParameterId id :
           {found->second.down, found->second.up, found->second.replacements}) {
        if (id != kNoParameter && std::ranges::count(ids, id) == 0) ids.push_back(id);
      }
    }
  }
  return ids;
}

ParameterId Model::add_parameter(std::string name, Shape shape, bool transposed) {
  const int64_t rows = shape.at(0);
  parameters.push_back({std::move(name), std::move(shape), transposed, 0, rows});
  return static_cast<ParameterId>(parameters.size() - 1);
}

AffineIds Model::add_affine(const std::string& name, Shape shape, int64_t bias_size,
                            bool transposed) {
  const ParameterId weight = add_parameter(name + ".weight", std::move(shape), transposed);
  parameters[weight].may_be_quantised = parameters[weight].shape.size() == 2;
  return {weight, bias_size > 0 ? add_parameter(name + ".bias", {bias_size}) : kNoParameter};
}

std::vector<ParameterId> Model::add_stack(const std::string& name, int64_t count,
                                          const Shape& shape, bool transposed) {
  std::vector<ParameterId> ids;
  for (int64_t index = 0; index < count; ++index) {
    ids.push_back(add_parameter(name, shape, transposed));
    parameters.back().first_row = index * shape[0];
    parameters.back().tensor_rows = count * shape[0];
    parameters.back().stacked = true;
    parameters.back().may_be_quantised = shape.size() == 2;
  }
  return ids;
}

Tiles Model::add_table(const std::string& name, int64_t tile_rows, int64_t width) {
  tile_rows = std::max(tile_rows, ceil_div(vocabulary, kMaxTiles));
  Tiles table;
  for (int64_t first = 0; first < vocabulary; first += tile_rows) {
    const int64_t rows = std::min(tile_rows, vocabulary - first);
    table.push_back({add_parameter(name, {rows, width > 0 ? width : hidden}), first, rows});
    parameters.back().first_row = first;
    parameters.back().tensor_rows = vocabulary;
    parameters.back().may_be_quantised = true;
  }
  return table;
}

void Model::add_head(const Head::Spec& spec, const Tiles& looked_up, bool tied) {
  embedding = looked_up;
  if (tied) tied_to_head = parameters[embedding[0].id].name;
  head = std::make_unique<Head>(
      spec, tied ? embedding : add_table(head_name_for(text_prefix), embedding[0].rows));
}

size_t Model::add_rope(Rope rope) {
  max_positions = std::max(max_positions, rope.max_positions);
  const size_t index = std::ranges::find(ropes, rope) - ropes.begin();
  if (index == ropes.size()) ropes.push_back(std::move(rope));
  return index;
}

BypassId Model::add_bypass(int64_t width) {
  bypass_widths.push_back(width);
  return static_cast<BypassId>(bypass_widths.size() - 1);
}

void Model::note_dropout(const Config& config, const std::vector<std::string>& keys,
                         double fallback) {
  std::vector<std::string> set;
  for (const std::string& key : keys) {
    const double rate = config.has(key) ? config.number(key, 0) : fallback;
    if (rate > 0) set.push_back(fmt::format("{} {}", key, rate));
  }
  if (!set.empty()) {
    notes.push_back(fmt::format("training applies no dropout, though config.json has {}",
                                fmt::join(set, ", ")));
  }
}

Model build_model(const Config& config, std::optional<WeightFormat> format) {
  const Family& family = find_family(config);
  Model model;
  model.family = config.text("model_type", "");
  model.is_multimodal = family.text_prefix != nullptr && model.family == family.model_type;
  for (const std::string& name : config.strings("architectures")) {
    if (!name.ends_with("ForCausalLM") && !name.ends_with("Model") &&
        !(model.is_multimodal && name.ends_with("ForConditionalGeneration"))) {
      config.reject("architectures", "Only causal language models are supported.");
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
  choose_format(config, format, model);
  return model;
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
  for (const auto& respell : model.respellings) respell(tensors);
  attach_prequantised(model, tensors, source);
  StoredTensor whole;
  for (Parameter& parameter : model.parameters) {
    if (is_grouped(parameter.format)) continue;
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

Model open_model(const std::filesystem::path& folder, std::optional<WeightFormat> format) {
  Model model = build_model(Config::read(folder / "config.json"), format);
  attach_weights(model, read_safetensors_folder(folder), folder);
  return model;
}

}  // namespace headrace
