#pragma once

#include "plan/serving/serving_plan.h"

// Experts that do not all fit are paged one by one, into slots that are their cache.
namespace headrace {

// Of all layers.
int64_t count_experts(const ServingPlan& plan);

// Whether some come from disk.
bool reads_experts(const ServingPlan& plan);

// What the plan, the pager and the runner hold for each of their many tensors.
int64_t expert_bookkeeping_bytes(const ServingPlan& plan);

// The plan's common slots, and on each side those of `cached_experts`, in classes of exactly their
// sizes. None is added for experts that are at home there.
Slots slots_with_experts(const ServingPlan& plan, bool shared_memory);

// What a step of `tokens` rows takes of one layer's experts on average, by where it finds them. The
// router is taken to favour none, which is the worst case for a cache.
Footprint expected_expert_bytes(const ServingPlan& plan, const Model& model,
                                const StageCall& router, int64_t tokens);

}  // namespace headrace
