#pragma once

#include "plan/serving/serving_plan.h"

// The cost model of inference. The forecast, the sizing of a batch and a router's first guess at an
// engine all follow from it.

namespace headrace {

// What each part of the machine spends on a step.
struct StepTime {
  double compute_seconds = 0;
  double memory_seconds = 0;
  double link_seconds = 0;
  double disk_seconds = 0;

  // They overlap, so a step takes as long as the slowest. Returns that time, and its name.
  std::pair<double, const char*> slowest() const;
};

// Where only the ratios of the rates matter, and those little, usual figures save a probe.
Hardware with_usual_rates(Hardware hardware);

StepTime predict_step(const ServingPlan& plan, const Model& model, const Hardware& hardware,
                      int64_t tokens, int64_t logit_rows);

// Of the weights that one token's step takes on average, those that are not where the device
// computes.
Footprint streamed_bytes(const ServingPlan& plan, const Model& model, const Hardware& hardware);

// The speed of decoding and of prefill, and what limits the first.
Json predict_serving(const ServingPlan& plan, const Model& model, const Hardware& hardware);

}  // namespace headrace
