#pragma once

#include "plan/serving/serving_plan.h"

namespace headrace {

// What an engine takes under a plan, beside its weights and its cache. The plan and the model must
// outlive it.
class ServingMemory {
 public:
  ServingMemory(const ServingPlan& plan, const Model& model, const Hardware& hardware);

  // The temporaries of a step or of an encoder's pass, where the device computes.
  int64_t workspace_bytes() const;
  // Those of what the host computes in a device's place.
  int64_t host_workspace_bytes() const;
  // Converting a slice to the plan's type, or packing a matrix of codes.
  int64_t loading_bytes() const;
  // Of the RAM: the logits, the sampler's rows, each sequence's tokens, blocks and mask, and what
  // drafts are made from.
  int64_t engine_bytes() const;

 private:
  int64_t block_bytes(const Block& block, int64_t rows, const Method& method) const;
  int64_t step_bytes() const;
  int64_t logit_bytes() const { return plan_.logit_rows() * model_.vocabulary * 4; }
  int64_t state_bytes() const { return plan_.step_tokens * plan_.state_width * 4; }

  const ServingPlan& plan_;
  const Model& model_;
  const Hardware& hardware_;
  Method method_;
};

}  // namespace headrace
