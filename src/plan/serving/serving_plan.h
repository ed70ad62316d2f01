#pragma once

#include "plan/hardware/hardware.h"
#include "plan/job.h"
#include "plan/serving/cache_layout.h"
#include "plan/training/slots.h"
#include "runtime/model_layout.h"

// The plan of inference: where weights live, how much a step takes, and the size of the KV cache.
namespace headrace {

// What drafts tokens. N-grams do beside each of the last three.
enum class Speculation : uint8_t { kOff, kNgram, kMtp, kSelf, kModel };

inline const char* name_of(Speculation kind) {
  return std::array{"off", "ngram", "mtp", "self", "model"}[static_cast<size_t>(kind)];
}

// What is absent is chosen.
struct ServingJob {
  DType precision = DType::kBF16;
  std::optional<int64_t> context_tokens;  // Of a prompt with its answer.
  std::optional<int64_t> step_tokens;
  std::optional<int64_t> sequences;  // That run at once.
  std::optional<int64_t> cache_tokens;

  // So many layers of each group are where the device computes, and take turns. By default, all.
  std::optional<int64_t> pool_layers;
  bool spills_layers = false;  // RAM then holds every layer of every block.

  std::optional<int64_t> host_rows;  // As ServingPlan has it.
  // The cache that comes before the weights. By default, that of a short context.
  std::optional<CacheSize> least_cache;
  bool grows_ram_tier = true;
  // By default it does, unless its towers are optional and would cost it the usual context.
  std::optional<bool> takes_media;
  std::optional<int64_t> media_rows;  // As ServingPlan has it.

  bool has_int8_cache = false;
  int64_t draft_rows = 0;    // That a step may take beside one sequence's own.
  int64_t draft_states = 0;  // As CacheSize has it.
  int64_t state_width = 0;   // Of the rows that an MTP head takes from a step, or 0.
  // Of the budgets' baseline, what a drafter holds only until the cache needs it.
  int64_t lent_bytes = 0;
  std::vector<int32_t> skipped_stages;  // A drafter's only: it does without them.
};

struct DraftPlan;

// Its calls take the experts one by one, and the head tile by tile.
struct ServingPlan : ModelLayout {
  struct Role {
    bool is_multiplied = false;  // And not only looked up.
    bool is_expert = false;
  };

  std::vector<Role> roles;  // By parameter.
  Slots slots;
  bool streams = false;  // Some weights move in every step.
  // `slots` are these, and by Side those of this many experts.
  Slots common_slots;
  std::array<int64_t, 2> cached_experts{};
  // Behind a device, the host computes an expert or an MLP that is in RAM on up to this many rows.
  int64_t host_rows = 0;

  int64_t step_tokens = 0;
  int64_t sequences = 0;  // And the rows of logits in a step, without those of drafts.
  int64_t context_tokens = 0;
  int64_t media_rows = 0;    // That an encoder takes at once. With none, it has no encoders.
  int64_t feature_rows = 0;  // Of the media that were encoded last, which are kept.
  CacheLayout cache;
  CacheSize pool;                      // Where the device computes.
  std::optional<int64_t> pool_layers;  // As the job has it.
  std::optional<CacheSize> ram_pool;   // Behind a device with its own memory.

  Speculation speculation = Speculation::kOff;
  std::shared_ptr<const DraftPlan> draft;  // If a model drafts.
  int64_t draft_rows = 0;                  // These two are as the job has them.
  int64_t state_width = 0;
  // If the drafter's memory is that of the first group's other blocks.
  std::optional<int64_t> blocks_beside_draft;
  std::vector<double> pass_seconds;  // A first guess, for 1, 2, 4 and so on rows of logits.

  int64_t workspace_bytes = 0;
  int64_t process_bytes = 0;
  int64_t driver_bytes = 0;
  int64_t ram_bytes = 0;
  int64_t vram_bytes = 0;
  int64_t disk_bytes = 0;

  int64_t logit_rows() const { return std::min(std::max(sequences, 1 + draft_rows), step_tokens); }
  int64_t pool_bytes() const { return cache.bytes(pool, pool_layers.value_or(INT64_MAX)); }
  int64_t lent_bytes() const {
    return blocks_beside_draft ? (pool.blocks - *blocks_beside_draft) * cache.groups[0].slot_bytes()
                               : 0;
  }
  // Of those that are kept, and of a step's.
  int64_t feature_bytes(const Model& model) const {
    const int64_t rows = feature_rows > 0 ? feature_rows + step_tokens : 0;
    return round_up(rows * model.hidden * size_of(precision), kDiskPageBytes);
  }
  int64_t ram_pool_bytes() const { return ram_pool ? cache.bytes(*ram_pool) : 0; }
  // Fewer than `sequences`, if the pool lacks room for their recurrent states.
  int64_t most_running() const {
    return cache.has_states() ? std::min(sequences, pool.states - 1) : sequences;
  }
  // The calls of the experts that follow a router's, or none.
  std::span<const StageCall> experts_of(const StageCall& call) const;

  // Once every parameter has its entries, and `media_rows` is 0 or not: the calls, the roles and
  // the cache's layout.
  void lay_out_calls(const Model& model, const ServingJob& job);
  // After `sequences`. Where the tokens of a medium see each other, a step must take them all.
  void set_media_rows(const Model& model, int64_t rows);
  // Sets the homes, by parameter, and the slots for reading `depth` stages ahead. Where a file has
  // another type, Home::kFile stands for a converted copy on disk. The totals are left alone.
  void place_weights(const Model& model, const Hardware& hardware, std::span<const Home> homes,
                     int64_t depth);
};

// A model that drafts, which is all where the device computes. Its figures are within the totals of
// its target's plan.
struct DraftPlan {
  std::shared_ptr<const Model> model;
  ServingPlan plan;
  bool has_own_cache = false;
  int64_t ram_bytes = 0;
  int64_t vram_bytes = 0;
};

// A pure function. It keeps room for a short context, gives the rest to the weights, and what they
// leave to the cache. Throws InputError, naming the smallest budget that works, if nothing fits.
ServingPlan plan_serving(const Model& model, const ServingJob& job, const Hardware& hardware,
                         const Budgets& budgets);

// With all weights where the device computes, whatever that takes. The job must state its context,
// its step, its sequences and its least cache.
ServingPlan plan_resident(const Model& model, const ServingJob& job, const Hardware& hardware);

// For an engine that borrows a trainer's runtime, with this layout, and all its memory from there.
// The job must state its context, its step and its sequences.
ServingPlan plan_on_trained_weights(const Model& model, const ModelLayout& trained,
                                    const ServingJob& job, const Hardware& hardware);
// What it borrows, with any layout.
LentMemory memory_to_lend(const Model& model, const ServingJob& job, const Hardware& hardware);

// Bytes by tier and purpose, and the choices.
Json to_json(const ServingPlan& plan, const Model& model);

}  // namespace headrace
