#include "models/adapters/peft_names.h"

#include <fmt/ranges.h>

#include "models/loading/multimodal.h"

namespace headrace {
namespace {

// It matches nothing in the multimodal class, which so fails and does not run without the adapter.
constexpr std::string_view kAlonePattern = R"(model\.(?=layers\.))";

}  // namespace

std::string module_of(const Parameter& weight) {
  const std::string name = weight.name.starts_with("language_model.")
                               ? respelled(weight.name, kModulePrefix)
                               : weight.name;
  return name.substr(0, name.rfind('.'));
}

std::string peft_name(const Parameter& weight, std::string_view tensor) {
  return fmt::format("{}{}.{}", kPeftPrefix, module_of(weight), tensor);
}

std::optional<std::string> prefix_in(const StoredTensors& tensors) {
  for (const char* prefix : {kModulePrefix, kLlavaPrefix, "language_model.", kAlonePrefix}) {
    const std::string start = fmt::format("{}{}layers.", kPeftPrefix, prefix);
    const auto next = tensors.lower_bound(start);
    if (next != tensors.end() && next->first.starts_with(start)) return prefix;
  }
  return std::nullopt;
}

bool is_loaded_alone(const Model& model) {
  return model.is_multimodal && model.family.starts_with("qwen3_5");
}

Json target_modules(const Model& model, const std::set<std::string>& endings) {
  if (!model.is_multimodal) return endings;
  // A name alone would also match the modules of a vision tower.
  return fmt::format(R"({}(.*\.)?({}))", is_loaded_alone(model) ? kAlonePattern : kModulePrefix,
                     fmt::join(endings, "|"));
}

std::string compared_name(const std::string& name) {
  if (!name.starts_with(kPeftPrefix)) return name;
  return std::string(kPeftPrefix) + respelled(name.substr(kPeftPrefix.size()), kModulePrefix);
}

Json compared_config(const Adapter& adapter) {
  Json config = Json::parse(adapter.config);
  const Json targets = config.value("target_modules", Json());
  if (targets.is_string() && targets.get<std::string>().starts_with(kAlonePattern)) {
    config["target_modules"] =
        kModulePrefix + targets.get<std::string>().substr(kAlonePattern.size());
  }
  return config;
}

}  // namespace headrace
