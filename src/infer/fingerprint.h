#pragma once

#include "models/model.h"

namespace headrace {

// Of a little of some hundred tensors, and of every adapter's in any order. It tells a model from
// its fine-tunes at once, where a hash of all weights might take minutes. It does not find damage.
uint64_t fingerprint_of(const Model& model);

}  // namespace headrace
