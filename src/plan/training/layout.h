#pragma once

#include <vector>

#include "plan/training/shards.h"
#include "runtime/model_layout.h"

namespace headrace {

// The rows of one kind that come with a token.
struct RowShare {
  double most = 0;
  double mean = 0;
  int64_t longest = 0;  // Of one sequence or medium.
};

ByRowKind<RowShare> row_shares(const Job& job);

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
  ByRowKind<RowShare> rows{{RowShare{1, 1, INT32_MAX}}};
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
  // The most of that kind. A micro-batch that has none still takes the room of one.
  int64_t micro_batch_rows(RowKind kind) const;
  int64_t step_rows(RowKind kind) const;
  // The most that an encoder takes at once, unless its block is row-wise.
  int64_t group_rows(const Encoder& encoder) const;
};

// Loading, updating and saving go through a parameter in slices of this many values. It depends on
// the trained shapes alone, as checkpoints are laid out by it.
int64_t slice_values_of(const Model& model);

// A slice's weights and then its state, as a checkpoint holds them.
inline int64_t record_bytes(int64_t values, const StateFormat& format) {
  return values * size_of(format.precision) + format.bytes(values);
}

// The Store entries of a training job, and what each one is.
struct Layout : ModelLayout {
  static constexpr int64_t kGatherAlignment = 256;

  // Each has a part per micro-batch.
  struct BypassEntries {
    EntryId value = 0;
    std::optional<EntryId> gradient;  // If its writer has a backward pass.
    int32_t first_reader = 0;
    int32_t last_reader = 0;
  };

  // Each has a part per micro-batch.
  struct StageEntries {
    std::optional<EntryId> input;
    std::optional<EntryId> output;
    // If it has a backward pass. The two are one entry, unless it changes the form of its rows.
    std::optional<EntryId> d_output;
    std::optional<EntryId> d_input;
    // It ends the frozen start of an encoder. Its output is read from the table of features.
    bool is_fed = false;
    std::vector<Edge> edges;
    std::vector<std::optional<EntryId>> ids;  // Of those edges that some call uses.
    std::vector<EntryId> saved;               // At Home::kNone if they are recomputed.
    // Its saved entries and the next stage's input are shared with other such stages.
    bool is_rebuilt = false;
    std::vector<BypassUse> bypasses;
  };

  StepShape shape;
  int64_t slice_values = 0;
  std::vector<int32_t> copies;  // By entry, as their parameters have.
  // A plan may take these, whose home is the disk, to be in remote memory. It cannot be run.
  std::vector<bool> remote;
  std::vector<bool> pooled;  // Such an activation has the rows of every rank.
  std::shared_ptr<const std::vector<ParameterShards>> shards;
  std::vector<RowKind> row_kinds;  // Of an activation, as is the next.
  std::vector<int64_t> row_bytes;
  std::vector<ParameterId> trained_ids;
  // Of the frozen starts of encoders. They run apart from the passes, once for each medium.
  std::vector<StageCall> frozen_calls;
  std::vector<StageEntries> stages;
  std::vector<BypassEntries> bypasses;
  EntryId d_hidden = 0;

  bool is_trained(ParameterId id) const { return std::ranges::binary_search(trained_ids, id); }
  // The stage whose output is fed, if the encoder has one.
  std::optional<int32_t> fed_stage(const Encoder& encoder) const;
  // Absent if the stage has no such activation.
  std::optional<EntryId> entry_of(int32_t stage, int32_t edge) const {
    if (edge >= 0) return stages[stage].ids[edge];
    if (edge == EdgeUse::kGradient) return stages[stage].d_output;
    return edge == EdgeUse::kInput ? stages[stage].input : stages[stage].output;
  }
  bool is_recomputed(int32_t stage) const {
    return !stages[stage].saved.empty() && entries[stages[stage].saved[0]].home == Home::kNone;
  }
  bool follows_rebuilt(int32_t stage) const { return stage > 0 && stages[stage - 1].is_rebuilt; }
  bool is_head(int32_t stage) const { return stage + 1 == std::ssize(stages); }

  int32_t ranks_in(EntryId activation) const { return pooled[activation] ? shape.ranks.count : 1; }
  const std::vector<Shard>& shards_of(ParameterId id) const { return (*shards)[id].shards; }
  // Of this rank's first, among a parameter's records.
  int64_t record_offset(ParameterId id) const {
    return parameters[id].first_slice * record_bytes(slice_values, shape.format);
  }
};

// Every home is RAM, but for the files. Without `saves`, the records have none. With a number of
// experts for each layer, it is a sample, as plan/training/sample.h describes.
Layout make_layout(const Model& model, const StepShape& shape, bool saves,
                   int32_t sampled_experts = INT32_MAX);

// Groups consecutive examples into micro-batches of about equal size, and of at most `limit`
// tokens. Returns the index of each one's first example, and then the number of examples.
std::vector<size_t> split_micro_batches(std::span<const int64_t> lengths, int64_t limit);

}  // namespace headrace
