#pragma once

#include "memory/pager.h"
#include "plan/serving/serving_plan.h"

namespace headrace {

// How much each expert has been used of late. The pager gives up the coldest, which makes its slots
// a cache. Where experts come from disk, the heat outlasts the process in a file, which is only a
// hint: one that is missing, damaged or cannot be written is passed over.
class ExpertHeat {
 public:
  ExpertHeat(const ServingPlan& plan, Pager& pager, std::optional<std::filesystem::path> file);

  // By this share of a step's tokens. A step's uses count only from its end. Otherwise the layers
  // that it has passed would look hotter than those ahead, and a scan would give up just what it
  // needs next.
  void use(const StageCall& expert, double share) { used_.emplace_back(&expert, share); }
  void end_step();
  // An expert that is held gives up its slot last.
  void hold(const StageCall& expert, bool holds);
  bool earns_the_device(const StageCall& expert) const { return of(expert) > least_on_device_; }

  // Between requests: starts to read the next of those that were hottest when the last process
  // ended. Returns whether some are left.
  bool warm_up();
  // If anything has changed.
  void save();

 private:
  double of(const StageCall& expert) const { return heats_[&expert - plan_.calls.data()]; }
  void set(const StageCall& expert, double heat);
  void restore(const std::filesystem::path& file);

  const ServingPlan& plan_;
  Pager& pager_;
  std::optional<std::filesystem::path> file_;
  // By call: the logarithm of its uses, of which later ones weigh more.
  std::vector<double> heats_;
  double clock_ = 32;  // Far above the heat of 0 that what was never used has.
  double saved_clock_ = clock_;
  double least_on_device_ = 0;
  std::vector<std::pair<const StageCall*, double>> used_;
  std::vector<const StageCall*> unread_;  // The hottest last.
};

}  // namespace headrace
