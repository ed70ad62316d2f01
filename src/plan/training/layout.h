#pragma once

#include <vector>

#include "memory/entry.h"
#include "models/blocks/expert_block.h"
#include "models/core/model.h"
#include "ops/optim/optimizer_state.h"
#include "plan/training/shards.h"

namespace headrace {

enum class Purpose : uint8_t { kWeights, kGradients, kOptimizer, kActivations, kFile };

// The bounds that a layout is made for. Tokens are those of one rank.
struct StepShape {
  StateFormat format;
  int64_t step_tokens = 0;
  int64_t longest_example = 0;
  // The size that micro-batches aim at, and the most rows that an MLP takes at once. It is the one
  // planned size that changes rounding.
  int64_t chunk_tokens = 0;
  // The head takes all tiles at once. Otherwise it sweeps them twice, for one more product.
  bool whole_head = true;
  double labelled_share = 1;  // At most, of any micro-batch.
  bool on_gpu = false;
  bool references = false;
  // Only every other block's input is kept. The backward pass first runs that block's forward pass
  // again, which rebuilds its inner activations and the next block's input.
  bool halves_inputs = false;
  Ranks ranks;
  // make_layout takes these from the model.
  int64_t adapter_rank = 0;
  bool has_quantised = false;

  Method method() const {
    return {format.precision, on_gpu, references, adapter_rank, has_quantised};
  }
  // Each chunk of the head reads and writes the fp32 gradient of the whole vocabulary.
  int64_t head_chunk_rows() const { return std::max<int64_t>(chunk_tokens / 4, 512); }
  // A micro-batch holds whole examples.
  int64_t micro_batch_tokens() const { return std::max(chunk_tokens, longest_example); }
  // The most that split_micro_batches makes of a step.
  int32_t max_micro_batches() const;
};

// Loading, updating and saving go through a parameter in slices of this many values. It depends on
// the trained shapes alone, as checkpoints are laid out by it.
int64_t slice_values_of(const Model& model);

// A parameter in its file, with a part for each slice.
Entry source_entry(const Parameter& parameter, int64_t slice_values);

// A slice's weights and then its state, as a checkpoint holds them.
inline int64_t record_bytes(int64_t values, const StateFormat& format) {
  return values * size_of(format.precision) + format.bytes(values);
}

// The Store entries of a training job, and what each one is.
struct Layout {
  static constexpr int64_t kGatherAlignment = 256;

  // A frozen parameter has only a source and weights. With Home::kFile, those are used where they
  // lie in the user's file. All hold this rank's shard alone.
  struct ParameterEntries {
    EntryId source = 0;  // A part per slice, as are the record and the state.
    EntryId record = -1;
    EntryId state = -1;
    EntryId weights = 0;
    EntryId gradient = -1;
    // The fp32 sum of the gradient, if it must last from one stage to another. Else a temporary.
    std::optional<EntryId> sink;
    // The state starts as zeros, so it is neither written nor read before the first update.
    bool starts_blank = false;
    Side update_side = Side::kHost;
    // In a sample, how many it stands for. With 0, its entries are those of another, or this rank
    // holds none of it.
    int32_t copies = 1;
    int64_t first_value = 0;  // Of the shard.
    int64_t values = 0;
    bool travels = false;  // As ParameterShards has it.
  };

  // Of a mixture of experts. It shares all but the routes with the others.
  struct RoutedEntries {
    std::optional<EntryId> normed;
    std::optional<EntryId> routes;
    std::optional<EntryId> sum;
    std::optional<EntryId> d_gates;
    // With a shared MLP, or where ranks split experts and pool it.
    std::optional<EntryId> d_output;
    std::optional<EntryId> outcome;  // Its own too.
    bool has_shared_mlp = false;
  };

  // Each has a part per micro-batch.
  struct BypassEntries {
    EntryId value = 0;
    std::optional<EntryId> gradient;  // If its writer has a backward pass.
    int32_t first_reader = 0;
    int32_t last_reader = 0;
  };

  // Each has a part per micro-batch.
  struct StageEntries {
    std::optional<EntryId> input;  // The first stage has none.
    std::vector<EntryId> saved;    // At Home::kNone if they are recomputed.
    // Its saved entries and the next stage's input are shared with other such stages.
    bool is_rebuilt = false;
    RoutedEntries routed;
    std::vector<BypassUse> bypasses;
  };

  // A stage with some of its tiles. All micro-batches pass through one visit before the next.
  struct Visit {
    int32_t stage = 0;
    Tiles tiles;
    std::vector<ParameterId> parameters;
    // The trained ones that no earlier visit uses. Their gradients are final after its backward
    // pass.
    std::vector<ParameterId> firsts;
    std::optional<ExpertCall> call;  // A mixture of experts is visited call by call.
    double repeats = 1;              // In a sample, how many it stands for.
    // Among several ranks: the room that its travelling weights take, and the trained parameters
    // that no earlier visit of its stage uses. Their sums are reduced after its backward pass.
    int64_t gathered_bytes = 0;
    std::vector<ParameterId> reduced;
  };

  StepShape shape;
  int64_t slice_values = 0;
  std::vector<Entry> entries;
  std::vector<Purpose> purposes;
  std::vector<int32_t> copies;  // As their parameters have.
  // A plan may take these, whose home is the disk, to be in remote memory. It cannot be run.
  std::vector<bool> remote;
  std::vector<bool> pooled;  // Such an activation has the rows of every rank.
  std::shared_ptr<const std::vector<ParameterShards>> shards;
  std::vector<ParameterEntries> parameters;
  ParameterId frozen_count = 0;
  int32_t first_backward_stage = 0;  // Below it, nothing needs a gradient.
  std::vector<StageEntries> stages;
  std::vector<BypassEntries> bypasses;
  std::vector<Visit> visits;
  EntryId d_hidden = 0;
  // What a head that is not whole carries from tile to tile.
  std::optional<EntryId> head_totals;
  std::optional<EntryId> head_gradient;

  std::span<const ParameterEntries> trained() const {
    return std::span(parameters).subspan(frozen_count);
  }
  bool is_in_place(ParameterId id) const {
    return entries[parameters[id].weights].home == Home::kFile;
  }
  bool is_recomputed(int32_t stage) const {
    return !stages[stage].saved.empty() && entries[stages[stage].saved[0]].home == Home::kNone;
  }
  bool follows_rebuilt(int32_t stage) const { return stage > 0 && stages[stage - 1].is_rebuilt; }
  bool is_head(int32_t stage) const { return stage + 1 == std::ssize(stages); }
  int64_t token_bytes(EntryId activation) const {
    return entries[activation].bytes / shape.step_tokens / ranks_in(activation);
  }
  int32_t ranks_in(EntryId activation) const { return pooled[activation] ? shape.ranks.count : 1; }
  const std::vector<Shard>& shards_of(ParameterId id) const { return (*shards)[id].shards; }
  // Of this rank's first, among a parameter's records.
  int64_t record_offset(ParameterId id) const {
    return first_slice(id) * record_bytes(slice_values, shape.format);
  }
  int64_t first_slice(ParameterId id) const { return parameters[id].first_value / slice_values; }
};

// Every home is RAM, but for the files. Without `saves`, the records have none. With a number of
// experts for each layer, it is a sample, as plan/training/sample.h describes.
Layout make_layout(const Model& model, const StepShape& shape, bool saves,
                   int32_t sampled_experts = INT32_MAX);

// Groups consecutive examples into micro-batches of about equal size, and of at most `limit`
// tokens. Returns the index of each one's first example, and then the number of examples.
std::vector<size_t> split_micro_batches(std::span<const int64_t> lengths, int64_t limit);

}  // namespace headrace
