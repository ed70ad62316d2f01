#include "models/loading/prequantised_config.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "base/error.h"

namespace headrace {
namespace {

constexpr const char* kSupportedMethods =
    "Supported: fp8 (E4M3 in blocks), awq and gptq (four bits), and mxfp4 for gpt-oss. Use one of "
    "those checkpoints, or the bf16 one.";

void replace_all(std::string& text, std::string_view old, std::string_view with) {
  for (size_t at = 0; (at = text.find(old, at)) != std::string::npos; at += with.size()) {
    text.replace(at, old.size(), with);
  }
}

// The text model of a multimodal one goes by either name.
std::string without_wrapper(std::string name) {
  replace_all(name, "language_model.model.", "model.");
  replace_all(name, "model.language_model.", "model.");
  return name;
}

// Writers spell these in either case.
std::string lower_case(const Config& settings, const std::string& key,
                       const std::string& fallback) {
  std::string text = settings.text(key, fallback);
  for (char& letter : text) letter = static_cast<char>(std::tolower(letter & 0xff));
  return text;
}

void expect_text(const Config& settings, const std::string& key, const std::string& supported) {
  if (lower_case(settings, key, supported) != supported) {
    settings.reject(key, fmt::format("Supported: {}.", supported));
  }
}

void read_fp8(const Config& settings, PrequantisedConfig& quantisation) {
  expect_text(settings, "fmt", "e4m3");
  expect_text(settings, "activation_scheme", "dynamic");
  expect_text(settings, "scale_fmt", "float");
  expect_text(settings, "expert_dtype", "fp8");
  if (!settings.strings("modules_to_convert").empty()) {
    settings.reject("modules_to_convert", "Only the layers' projections may be quantised.");
  }
  const std::vector<int64_t> block = settings.integers("weight_block_size");
  const auto is_size = [](int64_t size) { return size > 0 && size <= Config::kMaxCount; };
  if (block.size() != 2 || !std::ranges::all_of(block, is_size) || block[1] % kGroupDepth != 0) {
    settings.reject("weight_block_size",
                    fmt::format("Supported: FP8 with a scale for each block, such as [128, 128]. "
                                "The second size is a multiple of {}.",
                                kGroupDepth));
  }
  quantisation.grouping = {static_cast<int32_t>(block[1]), static_cast<int32_t>(block[0]),
                           DType::kF32};
}

void read_four_bits(const Config& settings, PrequantisedConfig& quantisation) {
  if (settings.count("bits") != 4) settings.reject("bits", "Supported: 4.");
  const int64_t size = settings.integer("group_size", 128, -1, Config::kMaxCount);
  if (size != -1 && (size == 0 || size % kGroupDepth != 0)) {
    settings.reject("group_size", fmt::format("Supported: multiples of {}, and -1.", kGroupDepth));
  }
  quantisation.grouping.depth = static_cast<int32_t>(std::max<int64_t>(size, 0));
  settings.require("lm_head", false);
  expect_text(settings, "pack_dtype", "int32");
  // GPTQModel's exceptions, by pattern.
  const Config dynamic = settings.object("dynamic");
  for (const std::string& pattern : dynamic.keys()) {
    if (pattern.starts_with("-:")) {
      quantisation.skipped.add(pattern.substr(2) + "*");
      continue;
    }
    const Config own = dynamic.object(pattern);
    if (own.count("bits", 4) != 4 || own.integer("group_size", size, -1, INT32_MAX) != size) {
      dynamic.reject(pattern, "Supported: four bits and one group size, for all modules alike.");
    }
  }
  for (const char* key : {"adapter", "rotation"}) {
    if (settings.has(key)) settings.reject(key, "Only checkpoints without one are supported.");
  }
}

void check_awq(const Config& settings) {
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    expect_text(settings, key, "gemm");
  }
  if (lower_case(settings, "backend", "") == "llm-awq") {
    settings.reject("backend", "Supported: AutoAWQ's layout, whose version is gemm.");
  }
  settings.require("zero_point", true);
}

// It signs a checkpoint as "gptqmodel:VERSION", alone or in a list beside the program that called
// it.
bool is_by_gptqmodel(const Config& settings) {
  const Config meta = settings.object("meta");
  std::vector<std::string> writers;
  try {
    writers = meta.strings("quantizer");
  } catch (const InputError&) {
    writers = {meta.text("quantizer", "")};
  }
  return std::ranges::any_of(writers,
                             [](const auto& name) { return name.starts_with("gptqmodel:"); });
}

void read_gptq(const Config& settings, PrequantisedConfig& quantisation) {
  const char* key = settings.has("checkpoint_format") ? "checkpoint_format" : "format";
  const std::string layout = lower_case(settings, key, "gptq");
  if (layout != "gptq" && layout != "gptq_v2") settings.reject(key, "Supported: gptq, gptq_v2.");
  settings.require("is_marlin_format", false);
  if (layout == "gptq") {
    quantisation.grouping.zero_offset =
        is_by_gptqmodel(settings) ? ZeroOffset::kWord : ZeroOffset::kEach;
  }
  quantisation.grouping.is_reordered = settings.flag("desc_act", false);
  for (std::string& name : settings.nested_strings("modules_in_block_to_quantize")) {
    quantisation.chosen.add(std::move(name));
  }
}

}  // namespace

void ModuleList::add(std::string pattern) {
  for (const char* repeat : {".*", ".+", "\\d+"}) replace_all(pattern, repeat, "*");
  std::erase_if(pattern, [](char letter) { return std::string_view("\\^$").find(letter) < 3; });
  pattern = without_wrapper(std::move(pattern));
  if (pattern.ends_with('.')) pattern.pop_back();
  if (pattern.find('*') == std::string::npos) {
    names_.insert(std::move(pattern));
  } else {
    patterns_.push_back("*" + pattern);
  }
}

// Thousands of names may meet thousands of modules, so each run of a module's parts is looked up.
bool ModuleList::contains(const std::string& module) const {
  const std::string name = without_wrapper(module) + ".";
  for (size_t begin = 0; begin < name.size(); begin = name.find('.', begin) + 1) {
    for (size_t end = begin; (end = name.find('.', end + 1)) != std::string::npos;) {
      if (names_.contains(std::string_view(name).substr(begin, end - begin))) return true;
    }
  }
  return std::ranges::any_of(patterns_, [&](const std::string& pattern) {
    return fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
  });
}

PrequantisedConfig read_prequantised_config(const Config& config) {
  const Config settings = config.object("quantization_config");
  const std::string method = lower_case(settings, "quant_method", "");
  PrequantisedConfig quantisation;
  if (method == "fp8") {
    quantisation.format = WeightFormat::kFp8;
    read_fp8(settings, quantisation);
  } else if (method == "awq" || method == "gptq") {
    quantisation.format = method == "awq" ? WeightFormat::kAwq : WeightFormat::kGptq;
    read_four_bits(settings, quantisation);
    method == "awq" ? check_awq(settings) : read_gptq(settings, quantisation);
  } else {
    settings.reject("quant_method", kSupportedMethods);
  }
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    for (std::string& name : settings.strings(key)) quantisation.skipped.add(std::move(name));
  }
  return quantisation;
}

}  // namespace headrace
