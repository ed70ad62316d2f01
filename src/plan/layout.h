#pragma once

#include <vector>

#include "memory/entry.h"
#include "models/model.h"

namespace headrace {

enum class Purpose : uint8_t { kSource, kWeights, kGradients, kOptimizer, kActivations };

// The Store entries of a training job, and what each one is.
struct Layout {
  // Loading and updating go through a parameter in slices of this many values.
  static constexpr int64_t kSliceValues = int64_t{1} << 20;

  struct ParameterEntries {
    EntryId source = 0;  // A part per slice, as is the state.
    EntryId weights = 0;
    EntryId gradient = 0;
    EntryId state = 0;
  };

  // Each has a part per micro-batch.
  struct StageEntries {
    std::optional<EntryId> input;  // The first stage has none.
    std::vector<EntryId> saved;    // Empty if they are recomputed.
  };

  std::vector<Entry> entries;
  std::vector<Purpose> purposes;
  std::vector<ParameterEntries> parameters;
  std::vector<StageEntries> stages;
  EntryId d_hidden = 0;
};

// The bounds that a layout is made for.
struct StepShape {
  DType precision = DType::kBF16;
  int64_t step_tokens = 0;
  int64_t micro_batch_tokens = 0;

  // The most that split_micro_batches makes of a step.
  int32_t max_micro_batches() const;
};

// Every home is RAM, but for the sources. Stages before `first_saving_stage` are recomputed.
Layout make_layout(const Model& model, const StepShape& shape, int32_t first_saving_stage);

// Groups consecutive examples into micro-batches of about equal size, and of at most `limit`
// tokens. Returns the index of each one's first example, and then the number of examples.
std::vector<size_t> split_micro_batches(std::span<const int64_t> lengths, int64_t limit);

}  // namespace headrace
