#pragma once

#include <vector>

namespace headrace {

// Whether loading blocks beats computing them again, by what each has lately taken here.
class RestoreChoice {
 public:
  explicit RestoreChoice(size_t tiers) : block_seconds_(tiers) {}

  void note_compute(double block_seconds) { blend(compute_seconds_, block_seconds); }
  void note_load(size_t tier, double block_seconds) { blend(block_seconds_[tier], block_seconds); }

  // A tier that is passed over is not measured, so each refusal is a little less sure. One slow
  // moment then cannot switch it off for good.
  bool loads_from(size_t tier) {
    if (compute_seconds_ == 0 || block_seconds_[tier] <= compute_seconds_) return true;
    block_seconds_[tier] *= kDoubt;
    return false;
  }

 private:
  static constexpr double kDoubt = 0.9;
  static constexpr double kNewWeight = 0.3;

  static void blend(double& mean, double value) {
    mean = mean == 0 ? value : mean + kNewWeight * (value - mean);
  }

  // 0 until it is measured.
  double compute_seconds_ = 0;
  std::vector<double> block_seconds_;
};

}  // namespace headrace
