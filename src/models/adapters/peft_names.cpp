#include "models/adapters/peft_names.h"

#include <fmt/ranges.h>

#include <regex>

#include "models/loading/multimodal.h"

namespace headrace {
namespace {

// It matches nothing in the multimodal class, which so fails and does not run without the adapter.
constexpr std::string_view kAlonePattern = R"(model\.(?=layers\.))";

}  // namespace

std::string tower_name(const std::string& name) {
  const std::string front(name.starts_with(kPeftPrefix) ? kPeftPrefix : "");
  const std::string_view rest = std::string_view(name).substr(front.size());
  for (const std::string_view other :
       {"vision_tower.vision_model.", "model.vision_tower.vision_model."}) {
    if (rest.starts_with(other)) {
      return fmt::format("{}model.vision_tower.{}", front, rest.substr(other.size()));
    }
  }
  return rest.starts_with("multi_modal_projector.") ? fmt::format("{}model.{}", front, rest) : name;
}

std::string module_of(const Parameter& weight) {
  const std::string name = weight.name.starts_with("language_model.")
                               ? respelled(weight.name, kModulePrefix)
                               : tower_name(weight.name);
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
  return model.is_multimodal && model.family.starts_with("qwen3_5") && model.encoders.empty();
}

Json target_modules(const Model& model, const std::set<std::string>& endings,
                    std::span<const ParameterId> weights) {
  if (!model.is_multimodal && model.encoders.empty()) return endings;
  // A name alone would also match the modules of a tower, so each is given with its path.
  if (model.encoders.empty() && model.text_prefix != kSmolVlmPrefix) {
    return fmt::format(R"({}(.*\.)?({}))", is_loaded_alone(model) ? kAlonePattern : kModulePrefix,
                       fmt::join(endings, "|"));
  }
  const std::regex layer(R"(\.\d+\.)");
  std::set<std::string> paths;
  for (const ParameterId id : weights) {
    const std::string module = module_of(model.parameters[id]);
    const bool names_layer = std::ranges::any_of(endings, [&](const std::string& ending) {
      return std::regex_search("." + ending, layer) && module.ends_with(ending);
    });
    paths.insert(names_layer ? module : std::regex_replace(module, layer, R"(.\d+.)"));
  }
  return fmt::format("{}", fmt::join(paths, "|"));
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
