// DPO (Rafailov et al., 2023). Examples come in pairs, the chosen one first. A reward is beta times
// an example's gain, and a pair's loss is -log sigmoid(chosen reward - rejected reward).

#include "train/objectives/objective.h"

namespace headrace {
namespace {

class Dpo final : public Objective {
 public:
  explicit Dpo(const ObjectiveOptions& options) : beta_(options.beta) {}

  Needs needs() const override { return {.group_size = 2, .references = true}; }
  Json recipe() const override { return {{"objective", "dpo"}, {"beta", beta_}}; }

  Coefficients coefficients(const Scores& scores) const override {
    const Tensor pairs = scores.gains.view({-1, 2});
    const Tensor slopes = pairs.select(1, 1).sub(pairs.select(1, 0)).mul_(beta_).sigmoid_();
    const Tensor both = new_rows(pairs, 2, DType::kF32);
    both.select(1, 0).copy_(slopes.mul_(beta_ / static_cast<double>(pairs.size(0))));
    both.select(1, 1).copy_(slopes.neg_());
    return {.of_examples = both.flatten()};
  }

  Loss loss(const Scores& scores) const override {
    Loss loss{.count = scores.gains.numel() / 2, .labels = scores.labels};
    const double* gain = scores.gains.data_ptr<double>();
    for (int64_t pair = 0; pair < loss.count; ++pair) {
      const double chosen = beta_ * gain[2 * pair];
      const double rejected = beta_ * gain[2 * pair + 1];
      const double margin = chosen - rejected;
      loss.sum += std::log1p(std::exp(-std::abs(margin))) + std::max(-margin, 0.0);
      loss.others["chosen"] += chosen;
      loss.others["rejected"] += rejected;
      loss.others["wins"] += margin > 0 ? 1 : 0;
    }
    return loss;
  }

  Json metrics(const Loss& loss) const override {
    const auto pairs = static_cast<double>(loss.count);
    const double chosen = loss.others.at("chosen");
    const double rejected = loss.others.at("rejected");
    return {{"reward_chosen", chosen / pairs},
            {"reward_rejected", rejected / pairs},
            {"reward_margin", (chosen - rejected) / pairs},
            {"reward_accuracy", loss.others.at("wins") / pairs}};
  }

 private:
  double beta_;
};

}  // namespace

std::unique_ptr<const Objective> make_dpo(const ObjectiveOptions& options) {
  return std::make_unique<Dpo>(options);
}

}  // namespace headrace
