#pragma once

#include <functional>

#include "plan/training/plan.h"

// Questions that are answered by planning a job several times.
namespace headrace {

// A job on a machine, and its plan.
struct Scenario {
  const Model* model = nullptr;
  Job job;
  Hardware hardware;
  Budgets budgets;
  Plan plan;
};

inline constexpr int64_t kLeastBatchTokens = 4096;

// Gives the scenario its fastest plan. False if none fits.
bool replan(Scenario& scenario);

// Doubles the batch, and plans again, for as long as transfers or the update hold the device up and
// doubling helps. The batch stays small enough for `least_steps` in an epoch.
void grow_batch(Scenario& scenario, int64_t least_steps,
                const std::function<bool(Scenario&)>& plan_again = replan);

struct Advice {
  std::string change;  // Flags, or words for a change of hardware.
  double speed_up = 1;
};

// The one change that gains the most tokens a second. Hardware is named only where it gains clearly
// more than any flag.
Advice best_change(const Scenario& scenario);

// Plans from the least RAM up to what holds everything, as `ram_bytes`, `step_seconds` and so on,
// with `least_ram_bytes`: the least budget that is within 1% of the best speed.
Json sweep_memory(const Scenario& scenario);

}  // namespace headrace
