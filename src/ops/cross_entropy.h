#pragma once

#include "ops/tensor.h"

namespace headrace {

struct CrossEntropy {
  Tensor losses;    // fp32 [rows]
  Tensor d_logits;  // Of scale x the sum of the losses. It shares the memory of the logits.
};

// Destroys the fp32 logits. With a `gradient_type` it also returns their gradient.
CrossEntropy cross_entropy(const Tensor& logits, const Tensor& targets,
                           std::optional<at::ScalarType> gradient_type = std::nullopt,
                           float scale = 1);

}  // namespace headrace
