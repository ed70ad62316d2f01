#include <array>

#include "models/adapters/tuning.h"
#include "plan/training/plan.h"

namespace headrace {
namespace {

// Its rows add up to the plan's totals.
Json placement_json(const Plan& plan) {
  constexpr std::array kPurposes = {"weights", "gradients", "optimizer", "activations"};
  std::array<PlannedBytes, kPurposes.size() + 1> by_purpose;
  for (size_t id = 0; id < plan.layout.entries.size(); ++id) {
    by_purpose[static_cast<size_t>(plan.layout.purposes[id])].add_entry(plan.layout, id);
  }
  Json json;
  for (size_t i = 0; i < kPurposes.size(); ++i) {
    json[kPurposes[i]] = to_json(by_purpose[i], by_purpose[i].remote_bytes);
  }
  if (plan.feature_bytes > 0) {
    json["features"] = to_json(Footprint{.disk_bytes = plan.feature_bytes});
  }
  json["buffers"] = to_json(footprint_of({}, plan.slots));
  json["temporaries"] =
      to_json(Footprint{plan.ram_bytes - plan.store.ram_bytes - plan.process_bytes,
                        plan.vram_bytes - plan.store.device_bytes - plan.driver_bytes});
  json["process"] = to_json(Footprint{plan.process_bytes, plan.driver_bytes});
  return json;
}

}  // namespace

Json to_json(const Footprint& bytes, int64_t remote_bytes) {
  return {{"vram_bytes", bytes.device_bytes},
          {"ram_bytes", bytes.ram_bytes},
          {"disk_bytes", bytes.disk_bytes},
          {"remote_bytes", remote_bytes}};
}

Json to_json(const Plan& plan, const Model& model) {
  constexpr std::array kFates = {"device", "ram", "disk", "", "recomputed"};
  const Layout& layout = plan.layout;
  Json activations = Json::array();
  for (const Layout::StageEntries& stage : layout.stages) {
    if (stage.saved.empty()) continue;
    const Home home = stage.is_rebuilt ? Home::kNone : layout.entries[stage.saved[0]].home;
    activations.push_back(layout.remote[stage.saved[0]] && !stage.is_rebuilt
                              ? "remote"
                              : kFates[static_cast<size_t>(home)]);
  }
  int64_t updated_on_device = 0;
  for (const ParameterId id : layout.trained_ids) {
    if (layout.parameters[id].update_side == Side::kDevice) {
      updated_on_device += model.parameters[id].size();
    }
  }
  int64_t in_place = 0;
  for (ParameterId id = 0; id < std::ssize(layout.parameters); ++id) {
    in_place += layout.is_in_place(id) ? layout.entries[layout.parameters[id].weights].bytes : 0;
  }
  const Prediction& step = plan.prediction;
  Json json = {
      {"version", 1},
      {"family", model.family},
      {"parameters", model.parameter_count()},
      {"active_parameters", model.active_parameter_count()},
      {"trained_parameters", count_values(model.trained())},
      {"streamed_in_place_bytes", in_place},
      {"parameters_updated_on_device", updated_on_device},
      {"precision", name_of(layout.shape.format.precision)},
      {"weights", model.weights_name(layout.shape.format.precision)},
      {"optimizer", name_of(layout.shape.format.moments)},
      {"ranks", layout.shape.ranks.count},
      {"sequence_parallel", layout.shape.ranks.sequence},
      {"expert_parallel", layout.shape.ranks.splits_experts},
      {"step_tokens", layout.shape.step_tokens},
      {"micro_batch_tokens", layout.shape.chunk_tokens},
      {"vocabulary_tiles", model.head->table().size()},
      {"head_passes", layout.shape.whole_head ? 1 : 2},
      {"inputs_kept_per_layer", layout.shape.halves_inputs ? 1 : 2},
      {"read_ahead", {{"tasks", plan.depths.actions}, {"slices", plan.depths.slices}}},
      {"blocks", activations.size()},
      {"recomputed_blocks", std::count(activations.begin(), activations.end(), "recomputed")},
      {"block_activations", activations},
      {"placement", placement_json(plan)},
      {"ram_bytes", plan.ram_bytes},
      {"vram_bytes", plan.vram_bytes},
      {"disk_bytes", plan.store.disk_bytes},
      {"remote_bytes", plan.store.remote_bytes},
      {"typical_step_tokens", step.tokens},
      {"step_seconds", step.step_seconds},
      {"tokens_per_second", 1 / step.seconds_per_token()},
      {"limited_by", step.limited_by()},
      {"wait_seconds", step.wait_seconds},
      {"recompute_seconds", step.recompute_seconds},
      {"busy_seconds",
       {{"compute", step.compute_seconds},
        {"update", step.update_seconds},
        {"link", step.link_seconds},
        {"disk", step.disk_seconds},
        {"remote", step.remote_seconds},
        {"network", step.network_seconds}}},
      {"step_read_bytes", step.disk_read_bytes},
      {"step_written_bytes", step.disk_write_bytes}};
  if (!model.encoders.empty()) json["tuning"] = describe_tuning(model);
  return json;
}

}  // namespace headrace
