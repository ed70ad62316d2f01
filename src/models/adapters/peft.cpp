#include "models/adapters/peft.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/random.h"
#include "io/json.h"
#include "models/adapters/peft_config.h"
#include "models/adapters/peft_names.h"
#include "models/adapters/peft_tensors.h"
#include "models/loading/multimodal.h"
#include "models/loading/source_reader.h"
#include "ops/linear/quantised.h"

namespace headrace {
namespace {

std::string last_part(const std::string& module) { return module.substr(module.rfind('.') + 1); }

// The weights that a low-rank change can apply to, in the model's order. Experts and their
// routers stay as they are.
std::vector<ParameterId> projections_of(const Model& model) {
  std::vector<ParameterId> ids;
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    if (!block->table().empty()) continue;
    std::ranges::copy_if(block->calls({.end_expert = 0}).back().parameters, std::back_inserter(ids),
                         [&](ParameterId id) {
                           return model.parameters[id].shape.size() == 2 &&
                                  model.parameters[id].takes_lora;
                         });
  }
  std::ranges::sort(ids);
  return ids;
}

// The embedding, and the head unless it is tied.
std::vector<const Tiles*> tables_of(const Model& model) {
  std::vector<const Tiles*> tables{&model.embedding};
  if (model.tied_to_head.empty()) tables.push_back(&model.head->table());
  return tables;
}

std::string replacements_name(const Model& model, const Tiles& table) {
  return peft_name(model.parameters[table[0].id], kReplacementsName);
}

Adapter& begin_adapter(Model& model) {
  if (!model.head) refuse("a model that embeds texts takes no adapter\n  Merge it with PEFT.");
  for (Parameter& parameter : model.parameters) parameter.is_frozen = true;
  Adapter& adapter = model.adapters.emplace_back();
  adapter.first_parameter = static_cast<ParameterId>(model.parameters.size());
  return adapter;
}

const Adapter::Change& add_low_rank(Model& model, ParameterId id, int64_t rank, double scale) {
  const Parameter weight = model.parameters[id];
  const int64_t out = weight.shape[weight.transposed ? 1 : 0];
  Adapter& adapter = model.adapters.back();
  adapter.rank = std::max(adapter.rank, rank);
  Adapter::Change& change = adapter.changes[id] = {
      .down = model.add_parameter(peft_name(weight, "lora_A.weight"), {rank, weight.size() / out}),
      .up = model.add_parameter(peft_name(weight, "lora_B.weight"), {out, rank}),
      .scale = static_cast<float>(scale)};
  model.parameters[change.down].part = model.parameters[change.up].part = weight.part;
  return change;
}

// It starts as the model's own.
void add_copy(Model& model, ParameterId id) {
  Parameter copy = model.parameters[id];
  copy.name = peft_name(copy, last_part(copy.name));
  copy.format = WeightFormat::kPlain;
  copy.is_frozen = copy.may_be_quantised = copy.is_stored_quantised = false;
  model.adapters.back().changes[id].whole = static_cast<ParameterId>(model.parameters.size());
  model.parameters.push_back(std::move(copy));
}

// Of the parts that are to be trained, unless the adapter has them.
void add_new_copies(Model& model, const Tuning& tuning, Json& config) {
  std::set<std::string> modules;
  for (ParameterId id = 0; id < std::ssize(model.own()); ++id) {
    const Parameter own = model.parameters[id];
    const std::map<ParameterId, Adapter::Change>& changes = model.adapters.back().changes;
    if (tuning.of(own.part) == Treatment::kTrained && !own.is_constant) {
      if (own.is_stored_quantised) {
        refuse("--tune: the {} is stored quantised, so it can only be adapted", name_of(own.part));
      }
      if (!changes.contains(id)) add_copy(model, id);
      if (changes.at(id).whole == kNoParameter) {
        refuse("--tune: the adapter that is continued has LoRA in the {}", name_of(own.part));
      }
    }
    if (changes.contains(id) && changes.at(id).whole != kNoParameter) {
      modules.insert(module_of(own));
    }
  }
  // PEFT saves a module with all that is inside it.
  std::vector<std::string> outermost;
  for (const std::string& module : modules) {
    if (outermost.empty() || !module.starts_with(outermost.back() + ".")) {
      outermost.push_back(module);
    }
  }
  if (!outermost.empty()) config[kSavedModulesKey] = outermost;
}

ParameterId add_replacements(Model& model, const Tiles& table, const std::vector<int64_t>& tokens) {
  if (std::ssize(tokens) > kMaxAdaptedTokens) {
    refuse("an adapter may train the rows of {} tokens, not of {}", kMaxAdaptedTokens,
           tokens.size());
  }
  const ParameterId id =
      model.add_parameter(replacements_name(model, table), {std::ssize(tokens), model.hidden});
  for (int64_t place = 0; place < std::ssize(tokens); ++place) {
    const int64_t token = tokens[place];
    if (token < 0 || token >= model.vocabulary || std::ranges::count(tokens, token) > 1) {
      refuse("the adapter's token {} is named twice, or is outside the model's vocabulary of {}",
             token, model.vocabulary);
    }
    const Tile& tile = table[token / table[0].rows];
    Adapter::Change& change = model.adapters.back().changes[tile.id];
    change.replacements = id;
    if (!change.runs.empty() && tokens[place - 1] == token - 1 && token > tile.first_id) {
      ++change.runs.back().count;
    } else {
      change.runs.push_back({token - tile.first_id, place, 1});
    }
  }
  return id;
}

// It is valid until the reader's next use. A quantised row is widened with its panel.
Tensor read_row(SourceReader& reader, const Parameter& tile, int64_t row) {
  const int64_t width = tile.shape[1];
  if (!tile.is_stored_quantised) return reader.read(tile, row * width, width);
  const int64_t size = quantised_bytes(tile.format, kPanelColumns, width);
  std::byte* panel = reader.read_bytes(tile, row / kPanelColumns * size, size).data();
  return widened(
      {.value = view_memory(panel, size, at::kByte, at::kCPU),
       .quantised = {{tile.format, kPanelColumns, width, DType::kF32}}})[row % kPanelColumns];
}

// They start as the rows that they replace.
void add_new_replacements(Model& model, const std::vector<int64_t>& tokens, Json& config) {
  Json indices;
  for (const Tiles* table : tables_of(model)) {
    std::vector<Parameter> tiles;
    for (const Tile& tile : *table) tiles.push_back(model.parameters[tile.id]);
    indices[last_part(module_of(tiles[0]))] = tokens;
    const ParameterId id = add_replacements(model, *table, tokens);
    model.parameters[id].initialise = [tiles, tokens, width = model.hidden](int64_t first,
                                                                            std::span<float> out) {
      SourceReader reader(
          std::max(width * 4, quantised_bytes(tiles[0].format, kPanelColumns, width)));
      const Tensor all = view_bytes(std::as_writable_bytes(out), {-1}, DType::kF32);
      for (int64_t at = first, end = first + std::ssize(out); at < end;) {
        const int64_t token = tokens[at / width];
        const Parameter& tile = tiles[token / tiles[0].shape[0]];
        const int64_t count = std::min(width - at % width, end - at);
        all.narrow(0, at - first, count)
            .copy_(read_row(reader, tile, token - tile.first_row).narrow(0, at % width, count));
        at += count;
      }
    };
  }
  config["trainable_token_indices"] = indices;
}

std::vector<ParameterId> choose_projections(const Model& model,
                                            const std::vector<std::string>& modules,
                                            const Tuning& tuning) {
  std::vector<ParameterId> all = projections_of(model);
  std::erase_if(all, [&](ParameterId id) {
    return tuning.of(model.parameters[id].part) != Treatment::kAdapted;
  });
  if (all.empty()) refuse("--tune leaves nothing for --lora to adapt");
  std::set<ParameterId> chosen;
  for (const std::string& wanted : modules) {
    std::set<std::string> known;
    bool matches = false;
    for (const ParameterId id : all) {
      const std::string module = module_of(model.parameters[id]);
      known.insert(last_part(module));
      if (!is_named(module, wanted)) continue;
      chosen.insert(id);
      matches = true;
    }
    if (!matches) {
      refuse("--lora-modules: this model has no projection \"{}\"\n  It has: {}.", wanted,
             fmt::join(known, ", "));
    }
  }
  return modules.empty() ? all : std::vector(chosen.begin(), chosen.end());
}

Json add_new_adapter(Model& model, const LoraOptions& options, uint64_t seed,
                     const Tuning& tuning) {
  const int64_t rank = options.rank.value_or(0);
  if (rank < 1 || rank > kMaxRank) refuse("--lora: the rank must be from 1 to {}", kMaxRank);
  const double alpha = options.alpha.value_or(2 * rank);
  const std::vector<ParameterId> ids = choose_projections(model, options.modules, tuning);
  std::set<std::string> modules(options.modules.begin(), options.modules.end());
  begin_adapter(model);
  for (const ParameterId id : ids) {
    if (options.modules.empty()) modules.insert(last_part(module_of(model.parameters[id])));
    const Adapter::Change& change =
        add_low_rank(model, id, rank, alpha / static_cast<double>(rank));
    Parameter& down = model.parameters[change.down];
    down.initialise = [key = random_bits(seed, id), bound = 1 / std::sqrt(down.shape[1])](
                          int64_t first, std::span<float> out) {
      for (float& value : out) {
        const double unit = static_cast<double>(random_bits(key, first++) >> 11) * 0x1p-53;
        value = static_cast<float>((2 * unit - 1) * bound);
      }
    };
    model.parameters[change.up].initialise = [](int64_t, std::span<float> out) {
      std::ranges::fill(out, 0.0F);
    };
  }
  return {{"peft_type", "LORA"},
          {"task_type", model.attended_encoder() != nullptr ? Json() : Json("CAUSAL_LM")},
          {"r", rank},
          {"lora_alpha", alpha == std::floor(alpha) ? Json(std::llround(alpha)) : Json(alpha)},
          {"lora_dropout", 0.0},
          {"target_modules", target_modules(model, modules, ids)},
          {"fan_in_fan_out", model.parameters[ids[0]].transposed},
          {"bias", "none"},
          {"inference_mode", true}};
}

// The flags that shape a new adapter may stay on the command line, if they agree with this one.
void check_agreement(const Model& model, const LoraOptions& options, const PeftConfig& stored,
                     const Tuning& tuning) {
  const auto expect = [&](bool agrees, const char* flag) {
    if (agrees) return;
    refuse(
        "{} differs from the adapter that is continued, {}\n  Leave the flag out, or merge that "
        "adapter and train a new one.",
        flag, stored.source());
  };
  expect(options.rank.value_or(stored.rank()) == stored.rank(), "--lora");
  expect(options.alpha.value_or(stored.alpha()) == stored.alpha(), "--lora-alpha");
  std::vector<ParameterId> adapted;
  for (const auto& [id, change] : model.adapters.back().changes) {
    if (change.down != kNoParameter &&
        tuning.of(model.parameters[id].part) == Treatment::kAdapted) {
      adapted.push_back(id);
    }
  }
  expect(options.modules.empty() || choose_projections(model, options.modules, tuning) == adapted,
         "--lora-modules");
  const std::vector<int64_t> tokens = stored.tokens(module_of(model.parameters[0]), true);
  expect(options.tokens.empty() || !stored.has_tokens() ||
             std::ranges::is_permutation(tokens, options.tokens),
         "--lora-tokens");
}

// `prefix` is that of the file's names, against which the config's patterns are matched.
void add_stored_projections(Model& model, const PeftConfig& config, const StoredTensors& tensors,
                            const std::optional<std::string>& prefix) {
  for (const ParameterId id : projections_of(model)) {
    const std::string own = module_of(model.parameters[id]);
    const std::string module = prefix ? respelled(own, *prefix) : own;
    const auto down = tensors.find(peft_name(model.parameters[id], "lora_A.weight"));
    // An adapter for the language model alone has nothing for a tower, whatever its targets match.
    const bool is_text = model.parameters[id].part == Part::kLanguageModel;
    if (down == tensors.end() && !tensors.empty() && is_text && config.surely_targets(module)) {
      refuse("{}: this adapter is for another model, or is incomplete\n  It has no tensors for {}.",
             std::filesystem::path(config.source()).parent_path().string(), module);
    }
    if (down == tensors.end() || down->second.shape.size() != 2) continue;
    const int64_t rank = std::max<int64_t>(down->second.shape[0], 1);
    config.check_adapted(module, rank);
    add_low_rank(model, id, rank, config.scale(module, rank));
  }
}

// The modules that the adapter holds whole.
void add_stored_copies(Model& model, const PeftConfig& config, StoredTensors& tensors) {
  for (const std::string& name : config.saved_modules()) {
    std::set<Part> parts;
    for (const Parameter& own : model.own()) {
      if (is_inside(module_of(own), name)) parts.insert(own.part);
    }
    if (parts.empty() || parts.contains(Part::kLanguageModel)) {
      config.reject(kSavedModulesKey, "It may name the modules of encoders and projectors alone.");
    }
  }
  for (ParameterId id = 0; id < std::ssize(model.own()); ++id) {
    const Parameter own = model.parameters[id];
    if (!config.saves(module_of(own))) continue;
    if (own.is_constant && !tensors.contains(peft_name(own, last_part(own.name)))) continue;
    if (model.adapters.back().changes.contains(id)) {
      refuse("{}: it both adapts and replaces {}", config.source(), own.name);
    }
    add_copy(model, id);
  }
}

// Returns what the language model's modules start with in its file.
std::optional<std::string> add_stored(Model& model, const std::filesystem::path& folder,
                                      const PeftConfig& config) {
  StoredTensors tensors = read_adapter_tensors(folder);
  std::optional<std::string> prefix = prefix_in(tensors);
  respell_all(tensors, model.is_multimodal ? kModulePrefix : model.text_prefix,
              std::string(kPeftPrefix));
  rename_all(tensors, tower_name);
  Adapter& adapter = begin_adapter(model);
  adapter.config = to_text(config.json(), true) + "\n";
  adapter.dropout = static_cast<float>(config.dropout());
  add_stored_projections(model, config, tensors, prefix);
  add_stored_copies(model, config, tensors);
  for (const Tiles* table : tables_of(model)) {
    const std::vector<int64_t> tokens =
        config.tokens(module_of(model.parameters[table->front().id]), table == tables_of(model)[0]);
    if (!tokens.empty()) add_replacements(model, *table, tokens);
  }
  for (Parameter& parameter : std::span(model.parameters).subspan(adapter.first_parameter)) {
    auto found = tensors.extract(parameter.name);
    if (!found) refuse("{}: tensor \"{}\" is missing", folder.string(), parameter.name);
    if (found.mapped().shape != parameter.tensor_shape()) {
      refuse(
          "{}: this adapter is for another model\n  Tensor \"{}\" has shape {}, but this one needs "
          "{}.",
          folder.string(), parameter.name, found.mapped().shape, parameter.tensor_shape());
    }
    check_source(parameter, found.mapped());
    parameter.source = std::move(found.mapped());
  }
  drop_table_copies(model, tensors);
  if (model.is_multimodal) drop_idle_changes(tensors);
  if (!tensors.empty()) {
    refuse(
        "{}: tensor \"{}\" has no place in this model\n  An adapter may hold LoRA for the layers' "
        "projections, trainable tokens, and whole modules of encoders. If it is for this model, "
        "merge it with PEFT.",
        folder.string(), tensors.begin()->first);
  }
  if (adapter.changes.empty()) refuse("{}: this adapter has no tensors", folder.string());
  return prefix;
}

void respell_adapter(Model& model, const std::string& prefix) {
  for (Parameter& parameter :
       std::span(model.parameters).subspan(model.adapters.back().first_parameter)) {
    parameter.name =
        std::string(kPeftPrefix) + respelled(parameter.name.substr(kPeftPrefix.size()), prefix);
  }
}

}  // namespace

void add_stored_adapter(Model& model, const std::filesystem::path& folder) {
  add_stored(model, folder, PeftConfig(folder / kAdapterConfigName));
}

void add_trained_adapter(Model& model, const LoraOptions& options, uint64_t seed,
                         const Tuning& tuning) {
  Json config;
  bool has_tokens = false;
  std::optional<std::string> prefix;
  if (options.stored) {
    const PeftConfig stored(*options.stored / kAdapterConfigName);
    prefix = add_stored(model, *options.stored, stored);
    // Names from another multimodal class become this model's, unless alphas go by them.
    if (prefix != kAlonePrefix && stored.json().value("alpha_pattern", Json()).empty()) {
      prefix.reset();
    }
    check_agreement(model, options, stored, tuning);
    config = stored.json();
    has_tokens = stored.has_tokens();
  } else {
    config = add_new_adapter(model, options, seed, tuning);
    if (is_loaded_alone(model)) prefix = kAlonePrefix;
  }
  add_new_copies(model, tuning, config);
  if (!options.tokens.empty() && !has_tokens && tuning.llm != Treatment::kFrozen) {
    add_new_replacements(model, options.tokens, config);
  }
  for (Parameter& parameter : std::span(model.parameters).subspan(model.own().size())) {
    parameter.is_frozen = parameter.is_constant || tuning.of(parameter.part) == Treatment::kFrozen;
  }
  if (prefix) respell_adapter(model, *prefix);
  if (model.has_experts()) {
    model.notes.emplace_back("the adapter leaves the experts and their routers as they are");
  }
  Adapter& adapter = model.adapters.back();
  if (options.dropout) {
    if (*options.dropout < 0 || *options.dropout >= 1) refuse("--lora-dropout must be under 1");
    config["lora_dropout"] = *options.dropout;
    adapter.dropout = static_cast<float>(*options.dropout);
  }
  config["base_model_name_or_path"] = options.base_name;
  if (!options.base_revision.empty()) config["revision"] = options.base_revision;
  adapter.config = to_text(config, true) + "\n";
}

}  // namespace headrace
