#pragma once

#include "models/core/model.h"
#include "plan/hardware/hardware.h"
#include "plan/job.h"
#include "plan/training/slots.h"

// The plan of inference: where weights live, how much a step takes, and the size of the KV cache.
namespace headrace {

// What is absent is chosen.
struct ServingJob {
  DType precision = DType::kBF16;
  std::optional<int64_t> context_tokens;  // Of a prompt with its answer.
  std::optional<int64_t> step_tokens;
  std::optional<int64_t> sequences;  // That run at once.
  std::optional<int64_t> cache_tokens;
  // The layers of the cache that are where the device computes at any one time. By default, all.
  std::optional<int64_t> pool_layers;
  bool spills_layers = false;  // RAM holds every layer of every block that the device works on.
  std::optional<int64_t> host_rows;  // As ServingPlan has it.
  std::optional<int64_t> states;     // Recurrent ones, that come before the weights.
};

struct CacheLayout {
  int64_t layers = 0;
  int64_t layer_bytes = 0;  // Of one block. Direct I/O can move it.
  // The blocks that a sequence's recurrent state takes, and its fp32 values in a layer of one.
  int64_t state_blocks = 0;
  int64_t page_values = 0;
  bool has_layers_in_turn = true;  // A pass is done with each layer before it needs the next.

  int64_t block_bytes() const { return layers * layer_bytes; }
  // A sequence has its own state, and a stored one that it starts from or leaves behind.
  int64_t reserved_blocks() const { return 2 * state_blocks; }
};

// What the indexes of a cache take for each block of each tier.
inline constexpr int64_t kBlockIndexBytes = 320;

struct ServingPlan {
  struct ParameterEntries {
    EntryId source = 0;          // In slices of whole panels, unless it is stored quantised.
    EntryId weights = 0;         // With Home::kFile, it is used where it lies in the user's file.
    bool is_multiplied = false;  // And not only looked up.
    bool in_panels = false;
    bool is_expert = false;
  };

  // A stage with one of its tiles, if it has any.
  struct Visit {
    int32_t stage = 0;
    std::optional<Tile> tile;
    std::vector<ParameterId> parameters;  // The model's own.
    std::vector<Use> uses;                // Of those, and of what adapters add to them.
    // Of a router. Its routes decide which of them follow it.
    std::vector<Visit> experts;
    bool merges = false;       // It follows those.
    int64_t cache_layer = -1;  // That it attends to, or the last that its state lies in.
    int64_t first_state_value = 0;
  };

  DType precision = DType::kBF16;
  std::vector<Entry> entries;
  std::vector<ParameterEntries> parameters;
  std::vector<Visit> visits;
  Slots slots;
  bool streams = false;  // Some weights move in every step.
  // `slots` are these, and by Side those of this many experts.
  Slots common_slots;
  std::array<int64_t, 2> cached_experts{};
  // Behind a device, the host computes an expert or an MLP that is in RAM on up to this many rows.
  int64_t host_rows = 0;

  int64_t step_tokens = 0;
  int64_t sequences = 0;  // And the rows of logits in a step.
  int64_t context_tokens = 0;
  CacheLayout cache;
  int64_t blocks = 0;       // Where the device computes.
  int64_t pool_layers = 0;  // Of those blocks.
  int64_t ram_blocks = 0;   // Behind a device with its own memory.

  int64_t workspace_bytes = 0;
  int64_t process_bytes = 0;
  int64_t driver_bytes = 0;
  int64_t ram_bytes = 0;
  int64_t vram_bytes = 0;
  int64_t disk_bytes = 0;

  // Fewer than `sequences`, if the pool lacks room for their recurrent states.
  int64_t most_running() const;
  // Sets the homes, by parameter, and the slots for reading `depth` stages ahead. Where a file has
  // another type, Home::kFile stands for a converted copy on disk. The totals are left alone.
  void place_weights(const Model& model, const Hardware& hardware, std::span<const Home> homes,
                     int64_t depth);
  // The uses that fill a slice of a parameter's entry.
  std::vector<Use> load_uses(ParameterId id, int32_t slice) const;
};

CacheLayout cache_layout_of(const Model& model, DType precision);
// Gives each visit its place in the cache.
void assign_cache(const Model& model, const CacheLayout& layout,
                  std::span<ServingPlan::Visit> visits);

// A pure function. It keeps room for a short context, gives the rest to the weights, and what they
// leave to the cache. Throws InputError, naming the smallest budget that works, if nothing fits.
ServingPlan plan_serving(const Model& model, const ServingJob& job, const Hardware& hardware,
                         const Budgets& budgets);

// Bytes by tier and purpose, and the choices.
Json to_json(const ServingPlan& plan, const Model& model);

// The speed of decoding and of prefill, and what limits the first.
Json predict_serving(const ServingPlan& plan, const Model& model, const Hardware& hardware);

}  // namespace headrace
