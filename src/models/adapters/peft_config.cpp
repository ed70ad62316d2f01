#include "models/adapters/peft_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "models/adapters/peft_names.h"
#include "models/loading/multimodal.h"

namespace headrace {
namespace {

constexpr const char* kTokensKey = "trainable_token_indices";
constexpr const char* kTargetsKey = "target_modules";
constexpr const char* kExcludedKey = "exclude_modules";
constexpr const char* kLayersKey = "layers_to_transform";
constexpr size_t kMaxPatternBytes = 4096;

// Python finds the model by the last two.
constexpr std::array kHonouredKeys = {
    "peft_type",     "r",          "lora_alpha",        "lora_dropout",   "rank_pattern",
    "alpha_pattern", "use_rslora", kTargetsKey,         kExcludedKey,     kLayersKey,
    kTokensKey,      "bias",       "init_lora_weights", kSavedModulesKey, "base_model_name_or_path",
    "revision"};

constexpr std::array kHarmlessKeys = {
    // For PEFT's own loading.
    "task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config",
    "merge_weights", "megatron_config", "megatron_core",
    // The model settles these: how a matrix is stored, where its layers are, and what is tied.
    "fan_in_fan_out", "layers_pattern", "ensure_weight_tying",
    // They act only with an init_lora_weights or a use_qalora, which is checked.
    "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config",
    "qalora_group_size"};

// PEFT writes every feature's key, with a null, a false or an empty value if it is off.
bool is_set(const Json& value) { return !value.empty() && value != false; }

std::set<double> values_for(const auto& patterns, const std::string& module, double usual) {
  std::set<double> values;
  for (const auto& [pattern, value] : patterns) {
    if (std::regex_match(module, pattern)) values.insert(value);
  }
  return values.empty() ? std::set{usual} : values;
}

}  // namespace

bool is_inside(const std::string& module, const std::string& name) {
  return ("." + module + ".").find("." + name + ".") != std::string::npos;
}

bool is_named(const std::string& module, const std::string& ending) {
  return ("." + module).ends_with("." + ending);
}

PeftConfig::PeftConfig(const std::filesystem::path& path)
    : source_(path), json_(read_json_object(path)), config_(Config::read(path)) {
  config_.choice("peft_type", {"LORA"});
  config_.choice("bias", {"none"});
  for (const auto& [key, value] : json_.items()) {
    if (is_set(value) && std::ranges::count(kHonouredKeys, key) == 0 &&
        std::ranges::count(kHarmlessKeys, key) == 0) {
      config_.reject(key,
                     "That is not supported. Merge this adapter with PEFT, or remove the key if it "
                     "changes nothing.");
    }
  }
  // The other ways to start an adapter also change the model under it, or how it trains.
  if (json_.value("init_lora_weights", Json()).is_string()) {
    config_.choice("init_lora_weights", {"gaussian", "eva", "orthogonal", "nora"});
  }
  ranks_ = read_patterns("rank_pattern");
  alphas_ = read_patterns("alpha_pattern");
  for (const char* key : {kTargetsKey, kExcludedKey}) {
    if (!json_.value(key, Json()).is_string()) continue;
    const std::string pattern = config_.text(key, "");
    selections_[key] = compile(key, pattern == "all-linear" ? ".*" : pattern);
  }
}

// It is matched without backtracking, so that no pattern takes long.
std::regex PeftConfig::compile(const std::string& key, const std::string& pattern) const {
  if (pattern.size() > kMaxPatternBytes) {
    config_.reject(key, fmt::format("A pattern may have {} bytes.", kMaxPatternBytes));
  }
  try {
    return std::regex(
        pattern, std::regex::ECMAScript | std::regex::nosubs | std::regex_constants::__polynomial);
  } catch (const std::regex_error&) {
    config_.reject(key, "That is no regular expression that can be read.");
  }
}

PeftConfig::Patterns PeftConfig::read_patterns(const std::string& key) const {
  const Config values = config_.object(key);
  Patterns patterns;
  for (const std::string& pattern : values.keys()) {
    patterns.emplace_back(compile(key, "(.*\\.)?(" + pattern + ")"), values.number(pattern));
  }
  return patterns;
}

double PeftConfig::dropout() const {
  const double rate = config_.number("lora_dropout", 0);
  if (rate >= 1) config_.reject("lora_dropout", "Expected a number under 1.");
  return rate;
}

bool PeftConfig::selects(const std::string& key, const std::string& module) const {
  if (selections_.contains(key)) return std::regex_match(module, selections_.at(key));
  return std::ranges::any_of(config_.strings(key),
                             [&](const std::string& name) { return is_named(module, name); });
}

// PEFT passes over the choice of layers beside a pattern, or for a module that is listed in full.
bool PeftConfig::has_layer_of(const std::string& module) const {
  const Json layers = json_.value(kLayersKey, Json());
  if (layers.empty() || selections_.contains(kTargetsKey) ||
      std::ranges::count(config_.strings(kTargetsKey), module) > 0) {
    return true;
  }
  return std::ranges::any_of(
      layers.is_array() ? config_.integers(kLayersKey)
                        : std::vector{config_.integer(kLayersKey, {}, 0, Config::kMaxCount)},
      [&](int64_t layer) { return module.find(fmt::format(".{}.", layer)) != std::string::npos; });
}

bool PeftConfig::surely_targets(const std::string& module) const {
  return !selections_.contains(kTargetsKey) && !config_.has(kLayersKey) &&
         !config_.has(kExcludedKey) && selects(kTargetsKey, module);
}

void PeftConfig::check_adapted(const std::string& module, int64_t rank) const {
  const auto expect = [&](bool agrees, const char* key) {
    if (agrees) return;
    config_.reject(key,
                   fmt::format("But the adapter's file changes {}, at rank {}.", module, rank));
  };
  // Tensors may have been renamed for another class, with the config left as it was.
  const std::array names = {module, respelled(module, kAlonePrefix),
                            respelled(module, kModulePrefix), respelled(module, kLlavaPrefix)};
  const auto is_target = [&](const std::string& name) { return selects(kTargetsKey, name); };
  const auto has_rank = [&](const std::string& name) {
    return values_for(ranks_, name, static_cast<double>(this->rank()))
        .contains(static_cast<double>(rank));
  };
  expect(!config_.has(kTargetsKey) || std::ranges::any_of(names, is_target), kTargetsKey);
  expect(!selects(kExcludedKey, module), kExcludedKey);
  expect(has_layer_of(module), kLayersKey);
  expect(std::ranges::any_of(names, has_rank), ranks_.empty() ? "r" : "rank_pattern");
}

double PeftConfig::scale(const std::string& module, int64_t rank) const {
  const std::set<double> alphas = values_for(alphas_, module, alpha());
  // PEFT takes the first in the order that they were given, which it does not save.
  if (alphas.size() > 1) {
    config_.reject("alpha_pattern", "Its patterns give " + module + " several alphas.");
  }
  const auto divisor = static_cast<double>(rank);
  return *alphas.begin() / (config_.flag("use_rslora", false) ? std::sqrt(divisor) : divisor);
}

bool PeftConfig::saves(const std::string& module) const {
  return std::ranges::any_of(saved_modules(),
                             [&](const std::string& name) { return is_inside(module, name); });
}

bool PeftConfig::has_tokens() const { return is_set(json_.value(kTokensKey, Json())); }

std::vector<int64_t> PeftConfig::tokens(const std::string& module, bool is_embedding) const {
  if (!has_tokens()) return {};
  const Json& all = json_.at(kTokensKey);
  Json own = is_embedding && !all.is_object() ? all : Json::array();
  for (const auto& [name, list] : all.items()) {
    if (all.is_object() && is_named(module, name)) own = list;
  }
  if (!own.is_array() || !std::ranges::all_of(own, std::mem_fn(&Json::is_number_integer))) {
    config_.reject(kTokensKey, "Expected a list of token ids, or such lists by module.");
  }
  return own;
}

}  // namespace headrace
