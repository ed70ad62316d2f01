#include "plan/serving/host_share.h"

#include "models/blocks/expert_block.h"

namespace headrace {

int64_t rows_worth_the_host(const Hardware& hardware) {
  // A profile has the device's rates and not the host's, so these are of a modest core.
  constexpr double kCoreBytesPerSecond = 8e9;
  constexpr double kCoreFlops = 4e10;
  const double link = hardware.link.bytes_per_second;
  const int threads = hardware.host.threads;
  const double reading = std::min(hardware.host.bytes_per_second, threads * kCoreBytesPerSecond);
  if (hardware.shares_memory() || reading <= link) return 0;
  // A row takes two operations for each weight, of two bytes.
  return std::min(static_cast<int64_t>(threads * kCoreFlops / link), kFewRows);
}

bool suits_the_host(const ServingPlan& plan, const Model& model, const ServingPlan::Visit& visit) {
  if (plan.host_rows == 0 || visit.tile || !visit.experts.empty() || visit.merges ||
      !model.blocks[visit.stage]->is_row_wise() || !model.blocks[visit.stage]->bypasses().empty()) {
    return false;
  }
  return std::ranges::none_of(visit.parameters, [&](ParameterId id) {
    const ServingPlan::ParameterEntries& own = plan.parameters[id];
    return (own.is_multiplied || own.is_expert) && plan.entries[own.weights].home == Home::kDevice;
  });
}

std::vector<Use> on_the_host(std::vector<Use> uses) {
  for (Use& use : uses) use.side = Side::kHost;
  return uses;
}

HandOver hand_over_of(const ServingPlan& plan, const Model& model) {
  int64_t chosen = 0;
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    const ExpertBlock* experts = as_experts(*block);
    if (experts != nullptr) chosen = std::max<int64_t>(chosen, experts->shape().chosen);
  }
  const int64_t rows = plan.host_rows > 0 ? plan.sequences * model.hidden : 0;
  return {plan.step_tokens * 2 * chosen, rows, rows * chosen};
}

int64_t host_share_workspace_bytes(const ServingPlan& plan, const Model& model, Method method) {
  method.on_gpu = false;
  const int64_t rows = std::min(plan.host_rows, plan.sequences);
  int64_t peak = 0;
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    if (rows == 0 || !block->is_row_wise()) continue;
    int64_t width = 0;
    for (const SavedTensor& saved : block->saved()) width += saved.width;
    peak = std::max(peak, block->forward_workspace_bytes(rows, method) +
                              rows * width * size_of(method.precision) + kMiB);
  }
  return peak;
}

}  // namespace headrace
