#include "plan/serving/host_share.h"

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

bool suits_the_host(const ServingPlan& plan, const Model& model, const StageCall& call) {
  if (plan.host_rows == 0 || call.stage < model.first_text_stage() || !call.tiles.empty() ||
      call.kind == Call::Kind::kRoute || call.kind == Call::Kind::kMerge ||
      !model.blocks[call.stage]->is_row_wise() || !model.blocks[call.stage]->bypasses().empty()) {
    return false;
  }
  return std::ranges::none_of(call.parameters, [&](ParameterId id) {
    const auto [is_multiplied, is_expert] = plan.roles[id];
    return id < std::ssize(model.own()) && (is_multiplied || is_expert) &&
           plan.entries[plan.parameters[id].weights].home == Home::kDevice;
  });
}

std::vector<Use> on_the_host(std::vector<Use> uses) {
  for (Use& use : uses) use.side = Side::kHost;
  return uses;
}

HandOver hand_over_of(const ServingPlan& plan, const Model& model) {
  int64_t chosen = 0;
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    chosen = std::max<int64_t>(chosen, block->router().value_or(RouterShape()).chosen);
  }
  const int64_t rows = plan.host_rows > 0 ? plan.sequences * model.hidden : 0;
  return {plan.step_tokens * 2 * chosen, rows, rows * chosen};
}

}  // namespace headrace
