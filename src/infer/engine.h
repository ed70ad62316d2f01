#pragma once

#include "infer/cache_memory.h"
#include "infer/media_runner.h"
#include "infer/speculate/speculator.h"
#include "infer/verifier.h"
#include "kv/layer_spill.h"
#include "plan/serving/step_costs.h"

namespace headrace {

// Generates for many requests at once. On a CPU, a request's tokens and log-probabilities have the
// same bits whatever else runs, whatever is drafted, and wherever the weights and its blocks are.
//
// If the plan's pool has only some layers, the others spill to RAM. With no RAM for them, each
// layer overwrites the last, and a request must end in the step that it starts in.
//
// For one thread, but for check(). The model, the plan and the resources must outlive it. After
// step() has thrown, it can only be destroyed.
class Engine {
 public:
  // Loads the weights that are not used in place. Resources::on_action is told the progress, and is
  // also called before each layer of a step. It may throw to end either.
  Engine(const Model& model, const ServingPlan& plan, const Resources& resources,
         const CacheOptions& options = {}, Guide guide = nullptr, DraftHooks hooks = {});
  // On a trainer's weights, and in memory from its runtime, which nothing else may use meanwhile.
  Engine(ModelRuntime& weights, const ServingPlan& plan);

  // Throws InputError for a request that cannot be served.
  void check(const Request& request) const;
  void add(RequestId id, Request request);
  // Takes back the answer's tokens from the place `length` on, counted with the prompt. What
  // follows is as if they had never been.
  void truncate(RequestId id, int64_t length) { scheduler_.truncate(id, length); }
  // No output follows.
  void cancel(RequestId id);

  bool has_requests() const { return scheduler_.running_count() + scheduler_.waiting_count() > 0; }
  std::vector<Output> step();

  // Between requests: moves new blocks on towards the lowest tier, and returns whether some are
  // left. With `wait`, it first waits for the writes that are under way.
  bool write_behind(bool wait);

  ExpertHeat& expert_heat() { return runner_.expert_heat(); }

  Json statistics();
  // Of the model, and then of it with each adapter.
  const std::vector<std::string>& identities() const { return identities_; }
  std::vector<std::string> fingerprints() const {
    return fingerprints_of(identities_, identity_.of_encoders());
  }

 private:
  bool keeps_no_cache() const { return plan_.pool_layers && !plan_.ram_pool; }
  ModelRuntime& load(const Resources& resources);
  StepRows rows_of(std::span<const Piece> pieces);
  void add_runs(const Piece& piece, StepRows& rows) const;
  std::span<float> compute(const StepRows& rows);
  std::vector<RequestId> finish_restores();

  const Model& model_;
  const ServingPlan& plan_;
  std::function<bool(double)> on_action_;
  CacheOptions options_;
  Allocator allocate_;
  // The pools come first: on a GPU, what is allocated later would free the workspace.
  std::vector<BlockPool> pools_ = make_pools(plan_, Side::kDevice, allocate_);
  MediaRunner::Memory media_memory_{model_, plan_, allocate_};
  ModelIdentity identity_{model_, plan_.precision, options_.identity};
  std::unique_ptr<DraftModel> draft_;  // Until the speculator has it.
  std::optional<ModelRuntime> own_weights_;
  ModelRuntime& runtime_;
  ModelRunner runner_{plan_, runtime_, allocate_, options_.heat_file};
  MediaRunner media_{plan_, runtime_, std::move(media_memory_)};
  std::vector<std::string> identities_ = identity_.finish();
  std::deque<LayerSpill> spills_;  // By group, or none.
  PrefixCache cache_{plan_.cache, plan_.pool,
                     make_tiers(plan_, options_, pools_, runtime_, allocate_), plan_.step_tokens,
                     options_.always_loads};
  Speculator speculator_{model_, plan_, cache_, pools_, nullptr, {}};
  Scheduler scheduler_{cache_, plan_.step_tokens, plan_.sequences, keeps_no_cache()};
  Verifier verifier_{model_.vocabulary, cache_, scheduler_, nullptr};
  StepCostFit costs_;
  int64_t steps_ = 0;
  int64_t prompt_tokens_ = 0;
  int64_t cached_tokens_ = 0;
  int64_t computed_prompt_tokens_ = 0;  // Again after a pre-emption.
  int64_t peak_blocks_ = 0;
};

}  // namespace headrace
