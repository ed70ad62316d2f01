#pragma once

#include <deque>

#include "infer/experts/expert_runner.h"

namespace headrace {

// Takes rows through a model's stages, on weights that are loaded. The plan and the runtime must
// outlive it. After it has thrown, it can only be destroyed.
class ModelRunner {
 public:
  // The experts' heat is kept in `heat_file`, if there is one.
  ModelRunner(const ServingPlan& plan, ModelRuntime& runtime, const Allocator& allocate,
              std::optional<std::filesystem::path> heat_file = std::nullopt);

  // Returns fp32 [logit rows, vocabulary] on the host, which the next call overwrites. `pools` is
  // by group. It calls `await` before each of their layers is first used.
  std::span<float> run(const StepRows& rows, std::span<const BlockPool> pools,
                       const std::function<void(const CachePlace&)>& await);
  // Likewise, the states that the last call was asked for.
  std::span<const float> states() const;

  ExpertHeat& expert_heat() { return experts_.heat(); }
  // Where the experts that steps used came from, and what the host computed in a device's place.
  Json statistics() const;

 private:
  struct Pass;

  std::optional<StageCall> join_head() const;
  std::vector<const StageCall*> lay_path() const;
  std::vector<const StageCall*> schedule(const Pass& pass);
  void schedule_to_router(const Pass& pass);
  bool is_for_host(const StageCall& call, const Pass& pass) const;
  void begin(Pass& pass) const;
  void start(const StageCall& call, std::span<const BlockPool> pools, Pass& pass);
  void point_at_cache(const CachePlace& place, std::span<const BlockPool> pools, Pass& pass) const;
  void perform(const StageCall& call, const Buffers& buffers, Pass& pass, const Tensor& hidden);
  void perform_head(const StageCall& call, const Weights& weights, Pass& pass) const;
  void perform_on_host(const StageCall& call, Pass& pass);
  Tensor host_logits(int64_t rows) const;

  const Model& model_;
  const ServingPlan& plan_;
  ModelRuntime& runtime_;
  Region logits_;
  Region states_;
  HostBuffers host_;
  std::optional<StageCall> whole_head_ = join_head();  // If all its tiles are resident.
  std::vector<const StageCall*> path_ = lay_path();    // All calls but those of experts.
  CallWeights weights_{plan_, runtime_, path_};
  ExpertRunner experts_;
  std::vector<std::vector<Edge>> edges_;  // By block.
  std::deque<const StageCall*> unscheduled_;
  int64_t layers_on_host_ = 0;
  int32_t last_mixing_stage_ = model_.last_mixing_stage();
};

}  // namespace headrace
