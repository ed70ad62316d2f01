#pragma once

#include "plan/serving/serving_plan.h"

// Behind a device, weights that are in RAM may be computed on there. For a few rows that is quicker
// than the link, which would carry every weight to use it a few times.
namespace headrace {

// The most rows for which it is, or 0.
int64_t rows_worth_the_host(const Hardware& hardware);

// Whether the host may take this call: it is an expert or a dense MLP, none of whose matrices
// lives on the device.
bool suits_the_host(const ServingPlan& plan, const Model& model, const StageCall& call);

std::vector<Use> on_the_host(std::vector<Use> uses);

// What the host and the device hand each other, in values.
struct HandOver {
  int64_t routes = 0;   // fp32
  int64_t rows = 0;     // In the plan's precision. It is room for those of `sequences` tokens.
  int64_t results = 0;  // fp32: what each of their experts makes of them.

  int64_t bytes() const { return round_up((routes + rows + results) * 4, kDiskPageBytes); }
};

HandOver hand_over_of(const ServingPlan& plan, const Model& model);

}  // namespace headrace
