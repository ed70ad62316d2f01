#pragma once

#include "infer/batch/batch_planner.h"
#include "infer/setup.h"

// The plan for a batch, where no answer is waited for and only the time of the whole counts.
namespace headrace {

// A pure function. Every step reads all weights, so it shares memory between the weights, the
// step and the cache as makes the passes cheapest in all. What `job` states is kept. With
// `needs_whole_blocks`, as for a cache on disk, the pool has every layer. Throws as plan_serving.
ServingPlan plan_batch(const Model& model, const ServingJob& job, const Workload& workload,
                       const Hardware& hardware, const Budgets& budgets,
                       bool needs_whole_blocks = false,
                       const Drafters& drafters = {Speculation::kOff});

// As set_up_serving, with that plan.
ServingSetup set_up_batch(ServingOptions options, const Workload& workload, const Model& model,
                          const Device& device);

}  // namespace headrace
