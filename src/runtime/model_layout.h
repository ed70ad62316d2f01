#pragma once

#include <optional>

#include "memory/entry.h"
#include "models/core/model.h"
#include "ops/optim/optimizer_state.h"

// A model in the Store, for training and inference alike. Nothing here allocates.
namespace headrace {

enum class Purpose : uint8_t { kWeights, kGradients, kOptimizer, kActivations, kFile };

// Among ranks, these hold one rank's shard.
struct ParameterEntries {
  EntryId source = 0;   // In its file, with a part for each slice.
  EntryId weights = 0;  // With Home::kFile, it is used where it lies in the user's file.
  int64_t values = 0;
  int64_t first_value = 0;
  int64_t first_slice = 0;
  // In a sample, how many it stands for. With 0, its entries are those of another, or this rank
  // holds none of it.
  int32_t copies = 1;
  bool travels = false;    // Ranks gather it for each call.
  bool is_packed = false;  // In panels.

  // The rest is for one that is trained.
  EntryId record = -1;  // A part per slice, as is the state.
  EntryId state = -1;
  EntryId gradient = -1;
  // The fp32 sum of the gradient, if it must last from one stage to another. Else a temporary.
  std::optional<EntryId> sink;
  // The state starts as zeros, so it is neither written nor read before the first update.
  bool starts_blank = true;
  Side update_side = Side::kHost;
};

// A call in its model. Its parameters end with those that adapters add.
struct StageCall : Call {
  int32_t stage = 0;
  bool is_first = false;  // Of its stage.
  std::vector<Use> uses;  // Of the weights that do not travel.

  // The rest is for training. These are the trained parameters that no earlier call uses. Their
  // gradients are final after its backward pass.
  std::vector<ParameterId> firsts;
  double repeats = 1;  // In a sample, how many it stands for.
  // Among several ranks: the room that its travelling weights take, and the trained parameters
  // that no earlier call of its stage uses. Their sums are reduced after its backward pass.
  int64_t gathered_bytes = 0;
  std::vector<ParameterId> reduced;
};

struct ModelLayout {
  DType precision = DType::kBF16;
  Moments moments = Moments::kF32;
  std::vector<Entry> entries;
  std::vector<Purpose> purposes;  // By entry.
  std::vector<ParameterEntries> parameters;
  std::vector<StageCall> calls;

  EntryId add_entry(Purpose purpose, Entry entry);
  // Adds its source and its weights, whose home is RAM.
  ParameterEntries add_weights(const Parameter& parameter, int64_t slice_values);
  // For a parameter that is not here at all.
  ParameterEntries add_absent(const char* name);
  // Once every parameter has its entries.
  void add_calls(const Model& model, int32_t stage, const Split& split);

  bool is_in_place(ParameterId id) const {
    return entries[parameters[id].weights].home == Home::kFile;
  }
  int32_t slices_of(ParameterId id) const {
    return parameters[id].copies > 0 ? entries[parameters[id].source].max_parts : 0;
  }
  // Those that read a slice of a parameter, and fill it in unless it is used in place.
  std::vector<Use> load_uses(ParameterId id, int32_t slice) const;
};

}  // namespace headrace
