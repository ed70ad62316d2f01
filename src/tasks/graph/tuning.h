#pragma once

#include "run/reporter.h"
#include "tasks/graph/node_trainer.h"

namespace headrace::graph {

struct Tuning {
  double l2 = 0;
  double learning_rate = 0;
  int64_t steps = 0;
};

// With few labels, how well a network does depends on how it is kept from learning them by heart,
// and that differs from graph to graph. This trains it under several settings around `usual`, and
// returns the one, and the step, at which the valid split's loss was lowest. What the user has
// given is not varied. A run with the result takes the very steps that were scored.
//
// The trainer is left in any state. Throws Stopped if asked to stop.
Tuning tune(const Batches::Source& source, NodeTrainer& trainer, const Tuning& usual,
            Reporter& reporter);

}  // namespace headrace::graph
