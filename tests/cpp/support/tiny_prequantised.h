#pragma once

#include "base/sizes.h"
#include "support/tiny_model.h"

namespace headrace {

inline constexpr std::array kTinyPrequantised = {
    R"({"quant_method": "fp8", "weight_block_size": [24, 64]})",
    R"({"quant_method": "awq", "bits": 4, "group_size": 128})",
    R"({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": true})",
};

// A pre-quantised checkpoint with seeded codes, whose other tensors are fp16. Its tensors lie
// anywhere in a block, in two files by turns, and its deeper matrices end in a short group.
inline Model make_tiny_prequantised(const char* settings, const TempFolder& folder,
                                    int64_t inner = 600) {
  Model model = build_model(
      Config::parse(fmt::format(R"({{"model_type": "qwen2", "vocab_size": 304, "hidden_size": 64,
                       "intermediate_size": {}, "num_hidden_layers": 2, "num_attention_heads": 4,
                       "num_key_value_heads": 2, "quantization_config": {}}})",
                                inner, settings),
                    "config.json"));
  Dice dice(0);
  StoredTensors tensors;
  std::array<std::string, 2> contents;
  std::map<std::string, size_t> files;
  const auto add = [&](const std::string& name, const char* type, const Shape& shape,
                       const auto& value_at) {
    std::string& bytes = contents[files[name] = tensors.size() % 2];
    bytes.append(dice.between(0, 9), '\0');
    const int64_t offset = std::ssize(bytes);
    for (int64_t at = 0; at < element_count(shape); ++at) {
      const auto value = value_at(at);
      bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
    }
    tensors[name] = {nullptr, offset, std::ssize(bytes) - offset, shape, type};
    if (tensors[name].type_name == "F16") tensors[name].dtype = DType::kF16;
  };
  const auto halves = [&](float centre, float spread) {
    return [=, &dice](int64_t) {
      return c10::Half(centre + spread * static_cast<float>(dice.between(-1000, 1000)) / 1000);
    };
  };
  const auto words = [&](int64_t) { return static_cast<uint32_t>(dice.between(0, UINT32_MAX)); };
  for (const Parameter& own : model.parameters) {
    if (own.first_row > 0) continue;
    if (!own.is_quantised()) {
      add(own.name, "F16", own.tensor_shape(), halves(own.shape.size() == 1 ? 0.5F : 0, 0.2F));
      continue;
    }
    const int64_t in = own.inputs();
    const int64_t out = own.outputs();
    const int64_t groups = ceil_div(in, own.grouping.depth);
    if (own.format == WeightFormat::kFp8) {
      add(own.name, "F8_E4M3", own.shape,
          [&](int64_t) { return static_cast<uint8_t>(words(0) & 0xbf); });
      add(own.name + "_scale_inv", "F16", {ceil_div(out, own.grouping.rows), groups},
          halves(0.2F, 0.1F));
      continue;
    }
    const std::string module = own.name.substr(0, own.name.rfind('.'));
    const bool is_awq = own.format == WeightFormat::kAwq;
    add(module + ".qweight", "I32", is_awq ? Shape{in, out / 8} : Shape{in / 8, out}, words);
    add(module + ".qzeros", "I32", {groups, out / 8},
        [&](int64_t) { return (words(0) & 0x11111111U) + 0x77777777U; });
    add(module + ".scales", "F16", {groups, out}, halves(0.02F, 0.01F));
    if (is_awq) continue;
    add(module + ".g_idx", "I32", {in},
        [&](int64_t at) { return static_cast<int32_t>(at * 11 % in / own.grouping.depth); });
  }
  for (size_t index = 0; index < contents.size(); ++index) {
    const auto file = std::make_shared<const File>(
        File::open(folder.write(std::to_string(index), contents[index]), File::Caching::kDirect));
    for (auto& [name, tensor] : tensors) {
      if (files[name] == index) tensor.file = file;
    }
  }
  attach_weights(model, std::move(tensors), "the pre-quantised checkpoint");
  return model;
}

}  // namespace headrace
