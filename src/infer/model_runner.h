#pragma once

#include <deque>

#include "infer/expert_runner.h"
#include "kv/tier.h"
#include "runtime/model_runtime.h"

namespace headrace {

// The rows of one step.
struct StepRows : CachedTokens {
  // The rows of one adapter are neighbours.
  struct Adapted {
    Reach tokens;
    Reach logit_rows;
  };

  std::vector<int64_t> logit_rows;
  std::map<int32_t, Adapted> adapted;
  Tensor features;  // That the splices take their rows from.
  const BlockPool* encoder_pool = nullptr;
};

// Takes rows through a model's stages, on weights that are loaded. The plan and the runtime must
// outlive it. After it has thrown, it can only be destroyed.
class ModelRunner {
 public:
  ModelRunner(const ServingPlan& plan, ModelRuntime& runtime, const Allocator& allocate);

  // Returns fp32 [logit rows, vocabulary] on the host, which the next call overwrites. `pools` is
  // by group. It calls `await` before each of their layers is first used.
  std::span<float> run(const StepRows& rows, std::span<const BlockPool> pools,
                       const std::function<void(const CachePlace&)>& await);

  // Where the experts that steps used came from, and what the host computed in a device's place.
  Json statistics() const;

 private:
  struct Pass;

  Weights weights_of(const StageCall& call, const Buffers& buffers, const StepRows& rows);
  std::vector<const StageCall*> schedule(const StepRows& rows);
  void schedule_to_router(const StepRows& rows);
  int64_t tokens_at(const StageCall& call, const StepRows& rows) const;
  bool is_for_host(const StageCall& call, const StepRows& rows) const;
  void begin(Pass& pass) const;
  void point_at_cache(const CachePlace& place, std::span<const BlockPool> pools, Pass& pass) const;
  void perform(const StageCall& call, const Buffers& buffers, Pass& pass, Tensor& hidden);
  void perform_on_host(const StageCall& call, Pass& pass);
  Tensor host_logits(int64_t rows) const;

  const Model& model_;
  const ServingPlan& plan_;
  ModelRuntime& runtime_;
  Region logits_;
  HostBuffers host_;
  ExpertRunner experts_{model_, plan_, runtime_, host_};
  std::vector<const StageCall*> path_;  // All calls but those of experts.
  std::deque<const StageCall*> unscheduled_;
  int64_t layers_on_host_ = 0;
  std::vector<Weight> views_;  // Each is used again while its parameter stays where it is.
  int32_t last_mixing_stage_ = model_.last_mixing_stage();
};

}  // namespace headrace
