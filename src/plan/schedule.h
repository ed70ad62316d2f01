#pragma once

#include "plan/layout.h"

// The order of all work. The planner sizes the slots from it, the pager reads ahead along it, and
// the trainer executes it.
namespace headrace {

struct Task {
  enum class Kind : uint8_t {
    // The subject is a parameter, and the part a slice of it.
    kLoad,
    kUpdate,
    // The subject is a parameter.
    kFinishGradient,
    kExport,
    // The subject is a stage, and the part a micro-batch.
    kForward,
    kHead,
    kBackward,
  };

  Kind kind = Kind::kLoad;
  int32_t subject = 0;
  int32_t part = 0;
};

struct Schedule {
  std::vector<Task> tasks;
  std::vector<std::vector<Use>> uses;  // Of each task.
};

struct Pass {
  int32_t micro_batches = 1;
  bool backward = false;
  // The last step's update is still due. Each parameter gets it just before its first use.
  bool update = false;
};

// Layer-major: every micro-batch passes through a stage before the next stage is fetched.
Schedule pass_schedule(const Model& model, const Layout& layout, const Pass& pass);

// One kind of task for every parameter: kLoad, kUpdate or kExport.
Schedule parameter_schedule(const Layout& layout, Task::Kind kind);

// For each stage, the parameters that no earlier stage uses. Their gradients are final after its
// backward pass.
std::vector<std::vector<ParameterId>> first_uses(const Model& model);

}  // namespace headrace
