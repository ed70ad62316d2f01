#include <array>

#include "io/json.h"
#include "plan/plan.h"

namespace headrace {

std::string plan_json(const Plan& plan, const Model& model) {
  constexpr std::array kPurposes = {"", "weights", "gradients", "optimizer", "activations"};
  constexpr std::array kHomes = {"vram_bytes", "ram_bytes", "disk_bytes"};
  Json placement;
  for (size_t id = 0; id < plan.layout.entries.size(); ++id) {
    const Entry& entry = plan.layout.entries[id];
    if (entry.home == Home::kSource) continue;
    Json& homes = placement[kPurposes[static_cast<size_t>(plan.layout.purposes[id])]];
    for (size_t home = 0; home < kHomes.size(); ++home) {
      const int64_t before = homes.contains(kHomes[home]) ? homes[kHomes[home]].get<int64_t>() : 0;
      homes[kHomes[home]] = before + (static_cast<size_t>(entry.home) == home ? entry.bytes : 0);
    }
  }
  int64_t blocks = 0;
  int64_t recomputed = 0;
  for (int32_t stage = 0; stage < std::ssize(model.blocks); ++stage) {
    if (model.blocks[stage]->saved().empty()) continue;
    ++blocks;
    recomputed += stage < plan.recomputed_stages ? 1 : 0;
  }
  const Json json = {{"version", 1},
                     {"family", model.family},
                     {"parameters", model.parameter_count()},
                     {"precision", plan.shape.precision == DType::kF32 ? "fp32" : "bf16"},
                     {"step_tokens", plan.shape.step_tokens},
                     {"micro_batch_tokens", plan.shape.micro_batch_tokens},
                     {"head_chunk_rows", plan.head_chunk_rows},
                     {"blocks", blocks},
                     {"recomputed_blocks", recomputed},
                     {"placement", placement},
                     {"workspace_bytes", plan.workspace_bytes},
                     {"ram_bytes", plan.ram_bytes},
                     {"vram_bytes", plan.store.device_bytes},
                     {"disk_bytes", plan.store.disk_bytes}};
  return json.dump(2) + "\n";
}

}  // namespace headrace
