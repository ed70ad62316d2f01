#pragma once

#include "plan/serving/serving_plan.h"

// Which drafter an engine gets, and its share of the budgets.
namespace headrace {

// Earlier answers are searched for n-grams as far back as this.
inline constexpr int64_t kRememberedTokens = 65536;
// The most rows that a model drafts from at once, for one sequence.
inline constexpr int64_t kMostDraftRows = 16;

struct Drafters {
  std::optional<Speculation> wanted;  // By default, the one that is predicted to be the fastest.
  // Opens the model of that kind, or returns null if there is none.
  std::function<std::shared_ptr<const Model>(Speculation)> open;
};

// A pure function. A drafter that was not asked for costs neither the usual context, nor sequences,
// nor the weights their place in memory. Throws as plan_serving does.
ServingPlan plan_speculation(const Model& model, const ServingJob& job, const Drafters& drafters,
                             const Hardware& hardware, const Budgets& budgets);

}  // namespace headrace
