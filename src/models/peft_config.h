#pragma once

#include "io/json.h"
#include "models/config.h"

namespace headrace {

// Whether a module's name ends with these whole parts.
bool is_named(const std::string& module, const std::string& ending);

// An adapter_config.json. Every fault throws InputError with the file and the key, as does a
// setting that would change the arithmetic and is not implemented.
class PeftConfig {
 public:
  explicit PeftConfig(const std::filesystem::path& path);

  const std::string& source() const { return source_; }
  const Json& json() const { return json_; }
  int64_t rank() const { return config_.count("r", 8); }
  double alpha() const { return config_.number("lora_alpha", 8); }
  double dropout() const;
  // False where only a pattern or a choice of layers could tell.
  bool surely_targets(const std::string& module) const;
  // Of the low-rank change to a module, such as model.layers.0.mlp.up_proj.
  double scale(const std::string& module, int64_t rank) const;

  bool has_tokens() const;
  // Whose rows of that table are replaced, in the order of their replacements.
  std::vector<int64_t> tokens(const std::string& module, bool is_embedding) const;

 private:
  std::string source_;
  Json json_;
  Config config_;
};

}  // namespace headrace
