#pragma once

#include "infer/step_rows.h"
#include "plan/serving/serving_plan.h"
#include "runtime/model_runtime.h"

namespace headrace {

// The handles that the stage calls of inference get. A call whose weights all live where the device
// computes keeps its handles, and passes the pager by: its bookkeeping would take longer than a
// small model's products. The plan and the runtime must outlive it.
class CallWeights {
 public:
  // For these of the plan's calls. The weights are loaded.
  CallWeights(const ServingPlan& plan, ModelRuntime& runtime,
              std::span<const StageCall* const> calls);

  bool is_resident(const StageCall& call) const { return resident_.contains(&call); }
  // That it needs of the pager.
  std::span<const Use> uses_of(const StageCall& call) const {
    return is_resident(call) ? std::span<const Use>() : call.uses;
  }
  // With the adapters of the step, which reach all its rows or those that have logits. Unless
  // they are kept, they are made in `room`.
  const Weights& of(const StageCall& call, const Buffers& buffers, const StepRows& rows,
                    bool has_all_rows, Weights& room);

 private:
  void fill(const StageCall& call, const Buffers& buffers, bool with_adapters, Weights& weights);

  const Model& model_;
  const ServingPlan& plan_;
  ModelRuntime& runtime_;
  std::unordered_map<const StageCall*, Weights> resident_;
  std::vector<Weight> views_;  // Each is used again while its parameter stays where it is.
};

}  // namespace headrace
