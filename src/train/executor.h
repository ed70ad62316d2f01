#pragma once

#include "plan/runtime.h"
#include "plan/training/plan.h"
#include "train/data/micro_batch.h"

namespace headrace {

// A Runtime for the schedules of training.
class Executor final : public Runtime {
 public:
  using Body = std::function<void(const Action&, const Buffers&)>;

  Executor(const Model& model, const Plan& plan, const Resources& resources);

  // Calls `body` for each action, once its buffers have arrived. It waits for the device once, at
  // the end. Returns how many were done, which is fewer than all only if it is `stoppable` and was
  // asked to stop.
  size_t run(const Schedule& schedule, const Body& body, bool stoppable);

  // Gives every activation one part for each of these micro-batches.
  void divide_activations(std::span<const MicroBatch> micro_batches);

 private:
  std::string describe(const Action& action) const;

  const Model& model_;
  const Layout& layout_;
  std::function<bool(double)> on_action_;
};

}  // namespace headrace
