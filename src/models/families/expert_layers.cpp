#include "models/families/expert_layers.h"

#include <fmt/ranges.h>

#include "base/error.h"

namespace headrace {
namespace {

// Replaces a tensor of [experts, rows, cols] with one for each name, in the order of its bytes.
void unstack(StoredTensors& tensors, const std::string& stack, const Shape& shape,
             const std::vector<std::string>& names) {
  const auto found = tensors.extract(stack);
  if (!found) return;
  StoredTensor piece = found.mapped();
  if (piece.shape != shape) {
    refuse("{}: tensor \"{}\" has shape {}, but config.json implies {}", piece.file->name(), stack,
           piece.shape, shape);
  }
  piece.bytes /= std::ssize(names);
  piece.shape = {shape[0] * shape[1] / std::ssize(names), shape[2]};
  for (const std::string& name : names) {
    if (!tensors.emplace(name, piece).second) {
      refuse(R"({}: tensor "{}" is there both alone and in "{}")", piece.file->name(), name, stack);
    }
    piece.offset += piece.bytes;
  }
}

}  // namespace

RouterShape read_router_shape(const Config& config, int64_t default_experts, int64_t default_chosen,
                              Model& model) {
  // Transformers takes either name for the other.
  const int64_t experts = config.count(
      "num_local_experts", config.count("num_experts", default_experts, kMaxExperts), kMaxExperts);
  if (config.count("num_experts", experts) != experts) {
    config.reject("num_experts", "Expected the same as num_local_experts.");
  }
  const int64_t chosen = config.count("num_experts_per_tok", default_chosen);
  if (chosen > experts) {
    config.reject("num_experts_per_tok", fmt::format("Expected at most the {} experts.", experts));
  }
  if (config.flag("output_router_logits", false) &&
      (!config.has("router_aux_loss_coef") || config.number("router_aux_loss_coef", 0) > 0)) {
    model.notes.emplace_back(
        "training adds no loss to balance the experts, though config.json has "
        "output_router_logits true");
  }
  if (const double jitter = config.number("router_jitter_noise", 0); jitter > 0) {
    model.notes.push_back(fmt::format(
        "training adds no noise before the router, though config.json has router_jitter_noise {}",
        jitter));
  }
  model.settings["chosen_experts"] = chosen;
  return {static_cast<int32_t>(experts), static_cast<int32_t>(chosen)};
}

AffineIds add_router(const std::string& name, const ExpertBlock::Spec& spec, bool has_bias,
                     Model& model) {
  const int64_t experts = spec.shape.experts;
  const AffineIds ids = model.add_affine(name, {experts, spec.hidden}, has_bias ? experts : 0);
  model.parameters[ids.weight].may_be_quantised = false;
  return ids;
}

std::vector<AffineIds> add_mxfp4_stack(const std::string& name, int64_t experts, int64_t out,
                                       int64_t in, Model& model) {
  const auto add = [&](const char* suffix, int64_t cols, WeightFormat format) {
    std::vector<ParameterId> ids = model.add_stack(name + suffix, experts, {out, cols});
    for (const ParameterId id : ids) {
      model.parameters[id].format = format;
      model.parameters[id].is_stored_quantised = true;
    }
    return ids;
  };
  const std::vector<ParameterId> codes = add("_blocks", in, WeightFormat::kMxfp4);
  const std::vector<ParameterId> scales =
      add("_scales", in / kGroupDepth, WeightFormat::kMxfp4Scales);
  std::vector<AffineIds> matrices(experts);
  for (int64_t i = 0; i < experts; ++i) matrices[i] = {.weight = codes[i], .scales = scales[i]};
  return matrices;
}

std::unique_ptr<const Block> make_swiglu_experts(ExpertBlock::Spec spec, const std::string& prefix,
                                                 const ExpertNames& names, int64_t inner,
                                                 Model& model) {
  const int64_t hidden = spec.hidden;
  const int64_t experts = spec.shape.experts;
  const std::string router = prefix + names.module + ".gate";
  const auto module_of = [=](int64_t expert, const std::string& matrix) {
    return fmt::format("{}{}.experts.{}.{}", prefix, names.module, expert, matrix);
  };
  spec.router = add_router(router, spec, false, model);
  for (int64_t expert = 0; expert < experts; ++expert) {
    spec.experts.push_back(
        {{{model.add_affine(module_of(expert, names.gate), {inner, hidden}), inner},
          {model.add_affine(module_of(expert, names.up), {inner, hidden}), inner}},
         model.add_affine(module_of(expert, names.down), {hidden, inner})});
  }
  model.respellings.emplace_back([=](StoredTensors& tensors) {
    std::vector<std::string> ins;
    std::vector<std::string> outs;
    for (int64_t expert = 0; expert < experts; ++expert) {
      ins.push_back(module_of(expert, names.gate) + ".weight");
      ins.push_back(module_of(expert, names.up) + ".weight");
      outs.push_back(module_of(expert, names.down) + ".weight");
    }
    unstack(tensors, prefix + "mlp.experts.gate_up_proj", {experts, 2 * inner, hidden}, ins);
    unstack(tensors, prefix + "mlp.experts.down_proj", {experts, hidden, inner}, outs);
    if (tensors.contains(router + ".weight")) return;
    if (auto found = tensors.extract(prefix + "mlp.gate.weight")) {
      tensors[router + ".weight"] = std::move(found.mapped());
    }
  });
  return std::make_unique<ExpertBlock>(std::move(spec));
}

}  // namespace headrace
