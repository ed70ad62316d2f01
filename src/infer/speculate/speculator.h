#pragma once

#include "infer/speculate/model_drafter.h"
#include "infer/speculate/ngram_drafter.h"

namespace headrace {

// For tests.
struct DraftHooks {
  bool is_eager = false;  // Drafts are taken to cost nothing, so every step has as many as fit.
  DraftListener listener;
};

// Adds drafted tokens to the steps of an engine. It measures what passes cost and what is accepted,
// and so drafts deeper, wider or not at all, as gives the most tokens a second. None of that
// changes an answer.
//
// All that it is given must outlive it, and it must outlive the sequences.
class Speculator {
 public:
  // `loaded` is the plan's draft, if it has one. On a GPU that comes before the target's runtime.
  Speculator(const Model& model, const ServingPlan& plan, PrefixCache& cache,
             std::span<const BlockPool> pools, std::unique_ptr<DraftModel> loaded,
             DraftHooks hooks);

  // Before a step. If the drafter has the memory of blocks that are wanted, it gives that up, and
  // is loaded again once they have not been for a while.
  void share_memory(const Scheduler& scheduler);
  // For the pieces that end where their answers do. It sets their `draft`.
  void draft(std::span<Piece> pieces, Drafts& drafts);
  StepRows::States needed_states(int64_t running) const;
  // Once the step's tokens are in their sequences. `states` are those that were asked for.
  void end_step(std::span<const Piece> pieces, const StepRows& rows, std::span<const float> states,
                double pass_seconds);
  void remember(const Sequence& sequence);

  Json statistics() const;

 private:
  static bool can_draft(const Piece& piece);
  Prices prices_for(int64_t tokens, int64_t most_rows) const;
  void place(std::span<const DraftPick> picks);
  void hand_over_states(std::span<const Piece> pieces, const StepRows& rows,
                        std::span<const float> states);
  bool withhold_blocks();

  const Model& model_;
  const ServingPlan& plan_;
  PrefixCache& cache_;
  std::span<const BlockPool> pools_;
  DraftHooks hooks_;
  std::optional<Resources> resources_;  // Of the drafter.
  Acceptance acceptance_{plan_.cache.has_states()};
  std::optional<PassCosts> costs_;  // Absent if it is off.
  NgramDrafter ngrams_;
  std::unique_ptr<ModelDrafter> drafter_;

  // Over the latest steps, for each token that a step has without drafts: the tokens that it made,
  // and the time that it took in plain passes.
  double recent_tokens_ = 1;
  double recent_passes_ = 1;
  double usual_threshold_ = 0;
  double drafting_seconds_ = 0;  // In this step.
  int64_t calm_passes_ = 0;      // Since the drafter's blocks were last wanted, or nearly.

  int64_t draft_tokens_ = 0;
  int64_t accepted_tokens_ = 0;
  double total_drafting_seconds_ = 0;
};

}  // namespace headrace
