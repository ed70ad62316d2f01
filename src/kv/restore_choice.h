#pragma once

#include <vector>

namespace headrace {

// Whether loading blocks beats computing them again, by what each has lately taken here.
class RestoreChoice {
 public:
  explicit RestoreChoice(size_t tiers) : loads_(tiers) {}

  void note_compute(double blocks, double seconds) { compute_.add(blocks, seconds); }
  void note_load(size_t tier, double blocks, double seconds) { loads_[tier].add(blocks, seconds); }

  // It loads until both are measured. A tier that is passed over is not measured, so each refusal
  // is a little less sure, and one slow moment cannot switch it off for good.
  bool loads_from(size_t tier) {
    Cost& load = loads_[tier];
    if (load.seconds * compute_.blocks <= compute_.seconds * load.blocks) return true;
    load.seconds *= kDoubt;
    return false;
  }

 private:
  static constexpr double kDoubt = 0.9;
  static constexpr double kRememberedBlocks = 512;

  // Each block weighs the same, so small transfers, which are all latency, do not decide for large.
  struct Cost {
    double blocks = 0;
    double seconds = 0;

    void add(double more_blocks, double more_seconds) {
      const double kept = kRememberedBlocks / (kRememberedBlocks + more_blocks);
      blocks = blocks * kept + more_blocks;
      seconds = seconds * kept + more_seconds;
    }
  };

  Cost compute_;
  std::vector<Cost> loads_;
};

}  // namespace headrace
