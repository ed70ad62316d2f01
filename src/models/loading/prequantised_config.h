#pragma once

#include <set>

#include "formats/slabs.h"
#include "models/core/config.h"

// The "quantization_config" of a pre-quantised checkpoint in FP8, AWQ or GPTQ.
namespace headrace {

// Modules, as a config lists them: by some parts of their names, or by a regular expression. Of
// those it takes only repeats, for any text, which is enough for a plan. A run goes by the files.
class ModuleList {
 public:
  void add(std::string pattern);
  bool empty() const { return names_.empty() && patterns_.empty(); }
  bool contains(const std::string& module) const;

 private:
  std::set<std::string, std::less<>> names_;
  std::vector<std::string> patterns_;  // For fnmatch.
};

struct PrequantisedConfig {
  WeightFormat format = WeightFormat::kPlain;
  Grouping grouping;  // A depth of 0 stands for all inputs.
  ModuleList skipped;
  ModuleList chosen;  // If empty, all are.

  bool quantises(const std::string& module) const {
    return !skipped.contains(module) && (chosen.empty() || chosen.contains(module));
  }
};

// Throws InputError for what is not supported, with what is.
PrequantisedConfig read_prequantised_config(const Config& config);

}  // namespace headrace
