#pragma once

#include "infer/sampler.h"
#include "infer/speculate/draft_model.h"
#include "infer/speculate/drafter.h"
#include "infer/speculate/pass_costs.h"

namespace headrace {

// Tests look at a drafter's logits here, with the tokens that they are to follow.
using DraftListener = std::function<void(std::vector<TokenId>, std::vector<float>)>;

// What a model drafter keeps of a sequence.
struct DraftTrack : DraftState {
  // For an MTP head: the target's states of some positions in a row, and its own by node.
  std::vector<float> states;
  int64_t first_state = 0;
  std::map<int32_t, std::vector<float>> node_states;
};

// Drafts with a model, which takes the likeliest nodes that it has not seen, pass by pass, for as
// long as their children are expected to be worth the pass. It draws them as the target will, with
// the same noise. The kinds differ in where their keys and values are.
class ModelDrafter : public Drafter {
 public:
  void propose(Drafts& drafts, const Prices& prices) final;
  // Once the step's tokens are in the sequence.
  void settle(const Draft& draft);
  // It may spend a little of the engine's time on finding out whether drafts would pay again.
  void earn(double seconds);

  // Those of the target that it needs from a step, with so many sequences running.
  StepRows::States needed_states(int64_t running) const;
  // Of the positions from `first` on.
  void take_states(Sequence& sequence, int64_t first, std::span<const float> states);

 protected:
  ModelDrafter(std::unique_ptr<DraftModel> loaded, const Model& target, DraftListener listener);

  virtual std::unique_ptr<DraftTrack> new_track() { return std::make_unique<DraftTrack>(); }
  // How many tokens it must compute before the root, or nothing if it cannot draft.
  virtual std::optional<int64_t> backlog(const Draft& draft) = 0;
  // Makes room for a node, whose parent has some. Returns false if there is none.
  virtual bool place(const Draft& draft, int32_t node) = 0;
  // Appends the runs of these nodes, and before those any rows that the root needs.
  virtual void add_runs(const Draft& draft, std::span<const int32_t> nodes, StepRows& rows) = 0;
  virtual std::span<const BlockPool> pools() const = 0;
  // Before the target's pass, and after it.
  virtual void end_drafting() {}
  virtual void end_step(const Draft& /*draft*/) {}
  // Called when the states of a prompt are about to be dropped.
  virtual void use_states(Sequence& /*sequence*/) {}

  const Model& model() const { return loaded_->model; }
  const ServingPlan& plan() const { return loaded_->plan; }
  DraftModel& loaded() const { return *loaded_; }
  DraftTrack& track_of(Sequence& sequence);
  // With the target's state before it, if the model takes one.
  void add_token(Sequence& sequence, int64_t position, bool has_logits, StepRows& rows);
  std::span<float> run(StepRows& rows);

 private:
  struct Round {
    std::vector<DraftPick> picks;
    double gain = 0;  // In tokens.
    int64_t backlog = 0;
  };

  double seconds_of(int64_t rows) const;
  Round choose_round(Drafts& drafts, const Prices& prices, double top_chance, bool is_probe);
  void expand(std::vector<DraftPick> picks, const Prices& prices);
  void add_node(Draft& draft, int32_t node, StepRows& rows);
  std::vector<Guess> guess(DraftPick pick, std::span<float> logits,
                           std::span<const float> state) const;

  std::unique_ptr<DraftModel> loaded_;
  const Model& target_;
  DraftListener listener_;
  PassCosts costs_{plan().pass_seconds};
  double top_chance_ = 0.75;  // That its best guess is accepted, of late.
  double spare_seconds_ = 0;
};

// For the draft of the target's plan. The cache and the pools are the target's, and must outlive
// it. No sequence that it has seen may.
std::unique_ptr<ModelDrafter> make_model_drafter(std::unique_ptr<DraftModel> loaded,
                                                 const Model& target, PrefixCache& cache,
                                                 std::span<const BlockPool> pools,
                                                 DraftListener listener);

}  // namespace headrace
