#pragma once

#include "plan/training/layout.h"

namespace headrace {

// Adds the uses of activations by one call of a mixture of experts, on one micro-batch.
// `in_training` says that the pass goes on to run backward.
void add_expert_uses(const Layout& layout, int32_t visit, int32_t part, bool forward,
                     bool in_training, std::vector<Use>& uses);

}  // namespace headrace
