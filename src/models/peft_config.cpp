#include "models/peft_config.h"

#include <algorithm>
#include <cmath>
#include <regex>

namespace headrace {
namespace {

constexpr const char* kTokensKey = "trainable_token_indices";
constexpr const char* kRemedy = "That is not supported. Merge this adapter with PEFT.";
constexpr size_t kMaxPatternBytes = 256;

// Beside these, each variant of LoRA has a switch that starts with "use_".
constexpr std::array kUnsupported = {
    "lora_bias",    "modules_to_save", "layer_replication", "target_parameters",
    "arrow_config", "kasa_config",     "monteclora_config", "alora_invocation_tokens"};

bool is_set(const Json& value) { return !value.empty() && value != false; }

}  // namespace

bool is_named(const std::string& module, const std::string& ending) {
  return ("." + module).ends_with("." + ending);
}

PeftConfig::PeftConfig(const std::filesystem::path& path)
    : source_(path), json_(read_json_object(path)), config_(Config::read(path)) {
  config_.choice("peft_type", {"LORA"});
  config_.choice("bias", {"none"});
  for (const auto& [key, value] : json_.items()) {
    const bool is_variant = key.starts_with("use_") && key != "use_rslora";
    if (is_set(value) && (is_variant || std::ranges::count(kUnsupported, key) > 0)) {
      config_.reject(key, kRemedy);
    }
  }
  // The other ways to start an adapter also change the model under it.
  if (json_.value("init_lora_weights", Json()).is_string()) {
    config_.choice("init_lora_weights", {"gaussian", "eva", "orthogonal"});
  }
}

double PeftConfig::dropout() const {
  const double rate = config_.number("lora_dropout", 0);
  if (rate >= 1) config_.reject("lora_dropout", "Expected a number under 1.");
  return rate;
}

bool PeftConfig::surely_targets(const std::string& module) const {
  if (!json_.value("target_modules", Json()).is_array() || config_.has("layers_to_transform") ||
      config_.has("exclude_modules")) {
    return false;
  }
  return std::ranges::any_of(config_.strings("target_modules"),
                             [&](const std::string& name) { return is_named(module, name); });
}

double PeftConfig::scale(const std::string& module, int64_t rank) const {
  const Config patterns = config_.object("alpha_pattern");
  std::optional<double> own;
  for (const std::string& pattern : patterns.keys()) {
    if (pattern.size() > kMaxPatternBytes) {
      config_.reject("alpha_pattern", "A pattern is too long.");
    }
    try {
      if (!std::regex_match(module, std::regex("(.*\\.)?(" + pattern + ")"))) continue;
    } catch (const std::regex_error&) {
      patterns.reject(pattern, "The key is no regular expression that can be read.");
    }
    // PEFT takes the first in the file's order, which a JSON object does not keep.
    if (own.value_or(patterns.number(pattern)) != patterns.number(pattern)) {
      patterns.reject(pattern, "Another pattern gives " + module + " another alpha.");
    }
    own = patterns.number(pattern);
  }
  const auto divisor = static_cast<double>(rank);
  return own.value_or(alpha()) / (config_.flag("use_rslora", false) ? std::sqrt(divisor) : divisor);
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
