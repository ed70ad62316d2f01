#pragma once

#include "models/blocks/head.h"
#include "plan/training/layout.h"
#include "train/data/batch_media.h"

namespace headrace {

// Whole examples laid end to end, with no padding. Or, where ranks split sequences, a range of
// that.
struct MicroBatch {
  std::unique_ptr<const Context> context;
  Targets targets;
  Tensor owners;  // For each target, the index in the batch of its example.
  BatchMedia media;
  ByRowKind<int64_t> first_rows{};  // Of this rank's part of the batch.
  // Where ranks split experts: each one's first row in their pool, and then the number of rows.
  std::vector<int64_t> pool_starts;

  int64_t tokens() const { return context->ids().size(); }
  int64_t rows(RowKind kind) const {
    return kind == RowKind::kTokens ? tokens() : media.rows(kind);
  }
  int64_t pooled_tokens() const { return pool_starts.empty() ? tokens() : pool_starts.back(); }
};

// The examples of each of so many takers, in order. The longest are dealt first, each to the taker
// that has the fewest tokens.
std::vector<std::vector<int64_t>> deal_examples(std::span<const int64_t> lengths, int32_t takers);

// This rank's part of a batch. A rank that would have nothing to do, where the others need it, gets
// a token without a label. `sequence` is the group of those that split sequences with it.
std::vector<MicroBatch> pack_micro_batches(const Batch& batch, const StepShape& shape,
                                           const Model& model, c10::Device device,
                                           const Group& sequence = {},
                                           const MediaLoader* load = nullptr);

}  // namespace headrace
