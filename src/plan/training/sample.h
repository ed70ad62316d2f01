#pragma once

#include "plan/training/plan.h"

// A model may have tens of thousands of experts' matrices, and a search replays a hundred
// candidates. So it works on a sample: a layout with only each layer's first groups of experts. The
// others get the same homes, so bytes are exact, and the replay stretches the groups that it has.
namespace headrace {

// How many of each layer's experts a sample has. It is all of them, where they are few.
int32_t sampled_experts(const Model& model);

// By parameter: itself, or the one of the sample that stands for it.
std::vector<ParameterId> representatives(const Model& model, int32_t sampled_experts);

// Of the whole model's entries and these slots.
PlannedBytes whole_footprint(const Layout& layout, const Slots& slots);

// By entry: how many of the whole model's transfers one of its transfers stands for.
std::vector<double> transfer_weights(const Layout& layout);

// For a plan of a sample: gives it the whole layout, and keeps the sample for replays.
void fill_out(Plan& plan, const Model& model, bool saves);

}  // namespace headrace
