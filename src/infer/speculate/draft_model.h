#pragma once

#include "infer/cache_memory.h"
#include "infer/model_runner.h"

namespace headrace {

// A model that drafts, loaded, with all its memory. That goes back to the system with it. The plan
// must outlive it.
struct DraftModel {
  // Of the RAM it charges a budget of its own, which is the plan's figure.
  DraftModel(const DraftPlan& planned, const Resources& shared)
      : draft(planned),
        ram("RAM", planned.ram_bytes),
        resources{shared.device, ram, shared.vram, {}, shared.on_action, shared.make_disk},
        pools(planned.has_own_cache ? make_pools(plan, Side::kDevice, allocate)
                                    : std::vector<BlockPool>()) {}

  const DraftPlan& draft;
  const Model& model = *draft.model;
  const ServingPlan& plan = draft.plan;
  Budget ram;
  Resources resources;
  Allocator allocate = std::bind_front(&Resources::allocate, resources);
  std::vector<BlockPool> pools;
  ModelRuntime runtime{model, plan, plan.slots, plan.workspace_bytes, resources};
  ModelRunner runner{plan, loaded(), allocate};

 private:
  ModelRuntime& loaded() {
    runtime.load([](ParameterId) { return true; }, false);
    return runtime;
  }
};

}  // namespace headrace
