#include "models/loading/multimodal.h"

#include "base/error.h"

namespace headrace {

std::string head_name_for(const std::string& prefix) {
  return prefix == kLlavaPrefix ? "language_model.lm_head.weight" : "lm_head.weight";
}

std::string respelled(const std::string& name, const std::string& prefix) {
  constexpr std::string_view kHead = "lm_head.";
  for (const std::string outer : {"", "language_model."}) {
    if (!name.starts_with(outer + kHead.data())) continue;
    return (prefix == kLlavaPrefix ? "language_model." : "") + name.substr(outer.size());
  }
  for (const std::string_view other : {kModulePrefix, kLlavaPrefix, "language_model."}) {
    if (name.starts_with(other)) return prefix + name.substr(other.size());
  }
  // As the language model has them alone.
  for (const char* own :
       {"model.layers.", "model.embed_tokens", "model.norm.", "model.per_layer"}) {
    if (name.starts_with(own)) return prefix + name.substr(name.find('.') + 1);
  }
  return name;
}

void rename_all(StoredTensors& tensors,
                const std::function<std::string(const std::string&)>& name_for) {
  for (auto& [name, tensor] : std::exchange(tensors, {})) {
    const std::string own = name_for(name);
    if (!tensors.try_emplace(own, tensor).second) {
      refuse(R"({}: tensor "{}" is there under two names)", tensor.file->name(), own);
    }
  }
}

void respell_start(StoredTensors& tensors, const std::vector<std::string>& others,
                   const std::string& start) {
  rename_all(tensors, [&](const std::string& name) {
    for (const std::string& other : others) {
      if (name.starts_with(other)) return start + name.substr(other.size());
    }
    return name;
  });
}

void respell_all(StoredTensors& tensors, const std::string& prefix, const std::string& front) {
  rename_all(tensors, [&](const std::string& name) {
    return name.starts_with(front) ? front + respelled(name.substr(front.size()), prefix) : name;
  });
}

}  // namespace headrace
