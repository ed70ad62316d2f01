#pragma once

#include "infer/model_runner.h"
#include "infer/scheduler.h"
#include "kv/layer_spill.h"
#include "kv/tiers/disk_tier.h"
#include "plan/serving/step_costs.h"

namespace headrace {

struct CacheOptions {
  std::optional<DiskCacheSite> site;
  ModelIdentity::Options identity;  // A lasting cache has it cover the weights in any case.
  bool always_loads = false;
  SharedTier shared;

  bool outlasts_process() const { return site || shared.make; }
};

// Generates for many requests at once. On a CPU, a request's tokens and log-probabilities have the
// same bits whatever else runs, and wherever the weights and its blocks are.
//
// If the plan's pool has only some layers, the others spill to RAM. With no RAM for them, each
// layer overwrites the last, and a request must end in the step that it starts in.
//
// For one thread, but for check(). The model, the plan and the resources must outlive it. After
// step() has thrown, it can only be destroyed.
class Engine {
 public:
  // Resources::on_action is also called before each layer of a step, and may throw to end it.
  Engine(const Model& model, const ServingPlan& plan, const Resources& resources,
         const CacheOptions& options = {}, Guide guide = nullptr);

  // Throws InputError for a request that cannot be served.
  void check(const Request& request) const;
  void add(RequestId id, Request request);
  // No output follows.
  void cancel(RequestId id) { scheduler_.remove(id); }

  bool has_requests() const { return scheduler_.running_count() + scheduler_.waiting_count() > 0; }
  std::vector<Output> step();

  // Between requests: moves new blocks on towards the lowest tier, and returns whether some are
  // left. With `wait`, it first waits for the writes that are under way.
  bool write_behind(bool wait);

  Json statistics();
  // Of the model, and then of it with each adapter.
  const std::vector<std::string>& identities() const { return identities_; }

 private:
  bool keeps_no_cache() const { return pool_.layers < plan_.cache.layers && plan_.ram_blocks == 0; }
  std::vector<std::unique_ptr<Tier>> make_tiers(const Resources& resources,
                                                const CacheOptions& options);
  std::optional<StepLoad> load_of(std::span<const Piece> pieces) const;
  void consult_guide(std::vector<Output>& outputs);
  std::span<float> compute(std::span<const Piece> pieces);
  std::vector<RequestId> finish_restores();
  std::vector<std::optional<Token>> sample(std::span<const Piece> pieces,
                                           std::span<float> logits) const;
  Output advance(const Piece& piece, std::span<std::optional<Token>> tokens);

  const Model& model_;
  const ServingPlan& plan_;
  Guide guide_;
  std::function<bool(double)> on_action_;
  BlockPool pool_;
  ModelIdentity identity_;
  ModelRunner runner_;
  std::vector<std::string> identities_ = identity_.finish();
  std::optional<LayerSpill> spill_;
  PrefixCache cache_;
  Scheduler scheduler_;
  StepCostFit costs_;
  int64_t steps_ = 0;
  int64_t prompt_tokens_ = 0;
  int64_t cached_tokens_ = 0;
  int64_t computed_prompt_tokens_ = 0;  // Again after a pre-emption.
  int64_t peak_blocks_ = 0;
  int64_t output_tokens_ = 0;
};

}  // namespace headrace
