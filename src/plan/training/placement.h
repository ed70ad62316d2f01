#pragma once

#include "plan/training/plan.h"

namespace headrace {

// What memory is given to first, once weights and gradients have theirs.
enum class Priority : uint8_t {
  kActivations,
  kState,
  // The embedding's state is the first thing that a step needs, so no compute can hide its traffic.
  kEmbeddingState,
};

// What the device's spare memory is given to first.
enum class Residents : uint8_t {
  kParameters,  // Each with its gradient and state, so that it never crosses the link.
  kInner,       // Inner activations, so that they are not recomputed.
  kInputs,      // Of the stages, which leaves the most RAM for state.
  kWeights,     // With their gradients, while their state streams past.
};

struct Policy {
  Priority priority = Priority::kEmbeddingState;
  // Of the inner activations that the device's memory cannot hold, which for a CPU is the RAM. The
  // rest are recomputed.
  double spilled_share = 1;
  Depths depths;
  bool uses_remote = true;
  Residents residents = Residents::kParameters;
  // Otherwise only the parameters whose weights or state live there are.
  bool updates_all_on_device = false;
};

// Gives homes to the entries of one layout. It ranks them by what they are worth in memory, and
// keeps the longest prefix that fits. The plans that it returns have no prediction, and are of
// a sample.
class Placer {
 public:
  Placer(const Model& model, const Job& job, const Hardware& hardware, const Budgets& budgets,
         const StepShape& shape);

  // The disk's budget is not its concern.
  std::optional<Plan> fit(const Policy& policy);
  Plan smallest(const Policy& policy);

 private:
  // Entries that get their home together.
  struct Unit {
    std::vector<EntryId> entries;
    int64_t bytes = 0;
    double recompute_seconds = 0;  // For each byte. Only inner activations have any.
    ParameterId parameter = kNoParameter;
    bool is_hot = false;  // Small, or touched by every tile or block.
    size_t device_rank = 0;
    std::optional<bool> is_recomputed;  // Where the ranks have agreed on it.
  };

  Unit unit_of(std::vector<EntryId> entries) const;
  std::vector<Unit> saved_units() const;
  void rank_units(const Policy& policy);
  void rank_for_device(Residents residents);
  std::optional<Plan> fit_ram(const Policy& policy, size_t on_device);
  // The first `on_device` units of the device's ranking live there. The rest of the first `in_ram`
  // live in RAM, and what remains beyond it.
  const Plan& place(const Policy& policy, size_t on_device, size_t in_ram);
  void count_bytes();

  const Model& model_;
  const Job& job_;
  const Hardware& hardware_;
  Budgets budgets_;
  Plan plan_;  // The latest placement.
  SlotSizer sizer_;
  std::vector<bool> is_looked_up_;  // By parameter: it is a tile of a stage that has no input.
  std::vector<Unit> units_;
};

}  // namespace headrace
