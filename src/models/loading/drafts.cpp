#include "models/loading/drafts.h"

#include <cstring>

#include "base/error.h"
#include "models/families/families.h"
#include "models/loading/prequantised.h"

namespace headrace {
namespace {

constexpr const char* kTokenOrderName = "masked_embedding.token_ordering";

// What its files hold as values takes `format`, or `of_tables` if it is of the vocabulary's size.
void quantise_for_drafts(Model& model, WeightFormat format, WeightFormat of_tables) {
  for (Parameter& own : model.parameters) {
    if (!own.may_be_quantised || own.is_stored_quantised) continue;
    own.format = own.tensor_rows == model.vocabulary && !own.stacked ? of_tables : format;
    model.format = format;
  }
}

// Most of what a head reads is the table, and it is the layer that cannot spare bits.
Model quantised_head(Model head, DType precision) {
  precision == DType::kF32 ? quantise_for_drafts(head, WeightFormat::kPlain, WeightFormat::kPlain)
                           : quantise_for_drafts(head, WeightFormat::kInt8, WeightFormat::kFp6);
  return head;
}

Model without_encoders(const ModelFiles& files) {
  return files.weights ? open_model(*files.weights, std::nullopt, false)
                       : build_model(Config::read(files.config), std::nullopt, false);
}

std::vector<int64_t> take_token_order(StoredTensors& tensors, int64_t vocabulary,
                                      const std::string& source) {
  const auto found = tensors.extract(kTokenOrderName);
  if (!found || found.mapped().type_name != "I64" || found.mapped().shape != Shape{vocabulary}) {
    refuse("{}: expected tensor \"{}\" as I64 [{}]", source, kTokenOrderName, vocabulary);
  }
  std::vector<int64_t> order(vocabulary);
  read_in_pieces(found.mapped(), [&](int64_t offset, std::span<const std::byte> bytes) {
    std::memcpy(reinterpret_cast<std::byte*>(order.data()) + offset, bytes.data(), bytes.size());
  });
  if (std::ranges::any_of(order, [&](int64_t id) { return id < 0 || id >= vocabulary; })) {
    refuse("{}: tensor \"{}\" has a token that is not in the vocabulary", source, kTokenOrderName);
  }
  return order;
}

Model open_assistant(const Config& config, const ModelFiles& files, const Model& target) {
  if (!target.family.starts_with("gemma4")) {
    config.reject("model_type",
                  fmt::format("It drafts for Gemma 4, and not for {}.", target.family));
  }
  Model model{.family = config.text("model_type", "")};
  build_gemma4_assistant(config, target, model);
  if (!files.weights) return model;
  StoredTensors tensors = read_safetensors_folder(*files.weights);
  if (MtpHead& mtp = model.mtp.value(); mtp.clusters > 0) {
    mtp.clustered_tokens = take_token_order(tensors, model.vocabulary, *files.weights);
  }
  attach_weights(model, std::move(tensors), *files.weights);
  return model;
}

}  // namespace

Model open_draft(const ModelFiles& files, const Model& target, DType precision) {
  const Config config = Config::read(files.config);
  const std::string type = config.text("model_type", "");
  if (type == "gemma4_assistant" || type == "gemma4_unified_assistant") {
    return quantised_head(open_assistant(config, files, target), precision);
  }
  Model model = without_encoders(files);
  if (!model.head || model.attended_encoder() != nullptr) {
    config.reject("model_type", "A draft must be a language model.");
  }
  if (precision != DType::kF32) {
    quantise_for_drafts(model, WeightFormat::kInt8, WeightFormat::kInt8);
  }
  return model;
}

std::optional<Model> open_mtp_head(const ModelFiles& files, const Model& target, DType precision) {
  if (!target.family.starts_with("qwen3_5")) return std::nullopt;
  const Config whole = Config::read(files.config);
  const Config config = target.is_multimodal ? whole.object("text_config") : whole;
  StoredTensors tensors = target.unused;
  std::erase_if(tensors, [](const auto& named) { return !named.first.starts_with("mtp."); });
  if (files.weights ? tensors.empty() : !config.has("mtp_num_hidden_layers")) return std::nullopt;
  Model model{.family = target.family + "_mtp"};
  build_qwen3_5_mtp(config, target, model);
  if (has_prequantised(tensors)) {
    model.prequantised_format = target.prequantised_format;
    model.prequantised_grouping = target.prequantised_grouping;
  }
  if (files.weights) attach_weights(model, std::move(tensors), *files.weights);
  return quantised_head(std::move(model), precision);
}

std::optional<Model> open_low_bit_copy(const ModelFiles& files, const Model& target) {
  if (std::ranges::any_of(target.own(), &Parameter::is_stored_quantised)) return std::nullopt;
  Model model = without_encoders(files);
  quantise_for_drafts(model, WeightFormat::kInt4, WeightFormat::kInt4);
  return model;
}

}  // namespace headrace
