#pragma once

#include <deque>

#include "infer/expert_runner.h"
#include "infer/identity.h"
#include "kv/tier.h"

namespace headrace {

// The rows of one step.
struct StepRows {
  // The rows of one adapter are neighbours.
  struct Adapted {
    Reach tokens;
    Reach logit_rows;
  };

  std::vector<int64_t> ids;
  std::vector<TokenRun> runs;
  std::vector<StateRoute> routes;  // One for each run, if the model has recurrent layers.
  std::vector<int64_t> logit_rows;
  std::map<int32_t, Adapted> adapted;
};

// Holds a model's weights as a plan says, and takes rows through its stages. The model, the plan
// and the resources must outlive it. After it has thrown, it can only be destroyed.
class ModelRunner {
 public:
  // Loads the weights that are not used in place. Resources::on_action is told the progress, and
  // may throw. `identity` is given every weight that it needs.
  ModelRunner(const Model& model, const ServingPlan& plan, const Resources& resources,
              ModelIdentity* identity = nullptr);

  // Returns fp32 [logit rows, vocabulary] on the host, which the next call overwrites. It calls
  // `await` before each layer of the pool is used.
  std::span<float> run(const StepRows& rows, const BlockPool& pool,
                       const std::function<void(int64_t)>& await);

  Runtime& runtime() { return runtime_; }
  // Where the experts that steps used came from, and what the host computed in a device's place.
  Json statistics() const;

 private:
  struct Pass;

  void load(const std::function<bool(double)>& on_action, ModelIdentity* identity);
  void load_slice(ParameterId id, int32_t slice, const Buffers& buffers) const;
  Weight weight_in(ParameterId id, std::span<std::byte> bytes, c10::Device device) const;
  Weights weights_of(const ServingPlan::Visit& visit, const Buffers& buffers, const StepRows& rows);
  std::vector<const ServingPlan::Visit*> schedule(const StepRows& rows);
  void schedule_to_router(const StepRows& rows);
  int64_t tokens_at(const ServingPlan::Visit& visit, const StepRows& rows) const;
  bool is_for_host(const ServingPlan::Visit& visit, const StepRows& rows) const;
  void begin(Pass& pass) const;
  void point_at_cache(const ServingPlan::Visit& visit, const BlockPool& pool, Pass& pass) const;
  void perform(const ServingPlan::Visit& visit, const Buffers& buffers, Pass& pass, Tensor& hidden);
  void perform_on_host(const ServingPlan::Visit& visit, Pass& pass);
  Tensor host_logits(int64_t rows) const;

  const Model& model_;
  const ServingPlan& plan_;
  Runtime runtime_;
  Region logits_;
  HostBuffers host_;
  ExpertRunner experts_{model_, plan_, runtime_, host_};
  std::deque<const ServingPlan::Visit*> unscheduled_;
  int64_t layers_on_host_ = 0;
  std::vector<Weight> views_;  // Each is used again while its parameter stays where it is.
  int32_t last_mixing_stage_ = model_.last_mixing_stage();
};

}  // namespace headrace
