// KTO (Ethayarajh et al., 2024). Each example is marked desirable (1) or undesirable (0), and its
// gain is held against a baseline: the mean gain of mismatched answers, which estimates how far the
// model has moved from its reference. With sign +1 for a desirable example, its loss is
//
//   weight * (1 - sigmoid(sign * beta * (gain - baseline)))
//
// No gradient flows through the baseline.

#include "train/objectives/objective.h"

namespace headrace {
namespace {

class Kto final : public Objective {
 public:
  explicit Kto(ObjectiveOptions options) : options_(std::move(options)) {}

  Needs needs() const override { return {.references = true, .marks = true, .mismatches = true}; }

  Json recipe() const override {
    return {{"objective", "kto"},
            {"beta", options_.beta},
            {"desirable-weight", options_.desirable_weight},
            {"undesirable-weight", options_.undesirable_weight}};
  }

  Coefficients coefficients(const Scores& scores) const override {
    const Tensor slopes = losses(scores).mul_(values(scores)).mul_(signs(scores));
    const auto examples = static_cast<double>(slopes.numel());
    return {.of_examples = slopes.mul_(options_.beta / examples).to(at::kFloat)};
  }

  Loss loss(const Scores& scores) const override {
    const auto sum = [](const Tensor& all) { return all.sum().item<double>(); };
    const Tensor rewards = scores.gains.mul(options_.beta);
    const int64_t examples = rewards.numel();
    return {sum(losses(scores)),
            examples,
            scores.labels,
            {{"desirable", sum(scores.marks)},
             {"chosen", sum(rewards.mul(scores.marks))},
             {"rejected", sum(rewards.mul(scores.marks.neg().add_(1)))},
             {"kl", baseline(scores) * static_cast<double>(examples)}}};
  }

  // A step may have examples of one kind only.
  Json metrics(const Loss& loss) const override {
    const auto examples = static_cast<double>(loss.count);
    const double desirable = loss.others.at("desirable");
    const double chosen = loss.others.at("chosen") / desirable;
    const double rejected = loss.others.at("rejected") / (examples - desirable);
    Json json = {{"kl", loss.others.at("kl") / examples}};
    if (desirable > 0) json["reward_chosen"] = chosen;
    if (desirable < examples) json["reward_rejected"] = rejected;
    if (desirable > 0 && desirable < examples) json["reward_margin"] = chosen - rejected;
    return json;
  }

 private:
  static double baseline(const Scores& scores) { return std::max(scores.mismatched_gain, 0.0); }
  static Tensor signs(const Scores& scores) { return scores.marks.mul(2).sub_(1); }

  Tensor values(const Scores& scores) const {
    return scores.gains.sub(baseline(scores)).mul_(signs(scores)).mul_(options_.beta).sigmoid_();
  }

  Tensor losses(const Scores& scores) const {
    const double more = options_.desirable_weight - options_.undesirable_weight;
    const Tensor weights = scores.marks.mul(more).add_(options_.undesirable_weight);
    return values(scores).neg_().add_(1).mul_(weights);
  }

  ObjectiveOptions options_;
};

}  // namespace

std::unique_ptr<const Objective> make_kto(const ObjectiveOptions& options) {
  return std::make_unique<Kto>(options);
}

}  // namespace headrace
