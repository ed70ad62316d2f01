#pragma once

#include <regex>

#include "io/json.h"
#include "models/core/config.h"

namespace headrace {

inline constexpr const char* kSavedModulesKey = "modules_to_save";

// Whether a module's name ends with these whole parts.
bool is_named(const std::string& module, const std::string& ending);
// Whether it has these whole parts anywhere.
bool is_inside(const std::string& module, const std::string& name);

// An adapter_config.json. Every fault throws InputError with the file and the key, as does any
// setting that is neither implemented nor known to be harmless. A module, such as
// model.layers.0.mlp.up_proj, is named as the adapter's file names it.
class PeftConfig {
 public:
  explicit PeftConfig(const std::filesystem::path& path);

  const std::string& source() const { return source_; }
  const Json& json() const { return json_; }
  int64_t rank() const { return config_.count("r", 8); }
  double alpha() const { return config_.number("lora_alpha", 8); }
  double dropout() const;
  [[noreturn]] void reject(const std::string& key, const std::string& reason) const {
    config_.reject(key, reason);
  }
  // False where only a pattern or a choice of layers could tell.
  bool surely_targets(const std::string& module) const;
  // For a module that the file adapts at this rank. PEFT would not load it unless the config
  // agrees.
  void check_adapted(const std::string& module, int64_t rank) const;
  // Of the low-rank change to a module.
  double scale(const std::string& module, int64_t rank) const;

  std::vector<std::string> saved_modules() const { return config_.strings(kSavedModulesKey); }
  // Whether modules_to_save names this module, or one around it.
  bool saves(const std::string& module) const;
  bool has_tokens() const;
  // Whose rows of that table are replaced, in the order of their replacements.
  std::vector<int64_t> tokens(const std::string& module, bool is_embedding) const;

 private:
  using Patterns = std::vector<std::pair<std::regex, double>>;

  std::regex compile(const std::string& key, const std::string& pattern) const;
  Patterns read_patterns(const std::string& key) const;
  // Whether target_modules or exclude_modules names the module.
  bool selects(const std::string& key, const std::string& module) const;
  bool has_layer_of(const std::string& module) const;

  std::string source_;
  Json json_;
  Config config_;
  Patterns ranks_;
  Patterns alphas_;
  std::map<std::string, std::regex> selections_;  // By key, of those that are not lists.
};

}  // namespace headrace
