#pragma once

#include "infer/request.h"
#include "plan/serving/serving_plan.h"
#include "run/reporter.h"
#include "runtime/model_runtime.h"

namespace headrace {

// Prompts that a run answers at each evaluation, with the weights that it trains.
struct SamplePrompts {
  std::vector<Request> requests;
  // Gets a step's whole answers, in the order of the requests.
  std::function<void(int64_t step, const std::vector<Output>&)> on_answers;

  // With up to so many at once.
  ServingJob job(const Model& model, DType precision, int64_t sequences) const;
  // The weights must have no update pending. If it `may_stop`, it throws Stopped when asked to.
  std::vector<Output> answer(ModelRuntime& weights, const ServingPlan& plan, Reporter& reporter,
                             bool may_stop) const;
};

}  // namespace headrace
