#pragma once

#include "models/head.h"
#include "train/dataset.h"

namespace headrace {

// Whole examples laid end to end, with no padding.
struct MicroBatch {
  PackedContext context;
  Targets targets;
  Tensor owners;            // For each target, the index in the batch of its example.
  int64_t first_token = 0;  // Of the batch.

  int64_t tokens() const { return context.ids().size(); }
};

std::vector<MicroBatch> pack_micro_batches(const Batch& batch, int64_t max_tokens, const Rope& rope,
                                           c10::Device device);

}  // namespace headrace
