#include "train/objectives/loss.h"

#include <cmath>

namespace headrace {

Loss& Loss::operator+=(const Loss& other) {
  sum += other.sum;
  labels += other.labels;
  pairs += other.pairs;
  chosen_rewards += other.chosen_rewards;
  rejected_rewards += other.rejected_rewards;
  wins += other.wins;
  return *this;
}

Json Loss::to_json(const std::string& prefix) const {
  Json json = {{prefix + "loss", mean()}};
  if (pairs == 0) return json;
  const auto count = static_cast<double>(pairs);
  json.update({{prefix + "reward_chosen", chosen_rewards / count},
               {prefix + "reward_rejected", rejected_rewards / count},
               {prefix + "reward_margin", (chosen_rewards - rejected_rewards) / count},
               {prefix + "reward_accuracy", static_cast<double>(wins) / count}});
  return json;
}

Loss preference_loss(const Tensor& gains, double beta, int64_t labels) {
  Loss loss{.labels = labels, .pairs = gains.numel() / 2};
  const double* gain = gains.data_ptr<double>();
  for (int64_t pair = 0; pair < loss.pairs; ++pair) {
    const double chosen = beta * gain[2 * pair];
    const double rejected = beta * gain[2 * pair + 1];
    const double margin = chosen - rejected;
    loss.sum += std::log1p(std::exp(-std::abs(margin))) + std::max(-margin, 0.0);
    loss.chosen_rewards += chosen;
    loss.rejected_rewards += rejected;
    loss.wins += margin > 0 ? 1 : 0;
  }
  return loss;
}

Tensor preference_scales(const Tensor& gains, double beta) {
  const Tensor pairs = gains.view({-1, 2});
  const Tensor slopes = pairs.select(1, 1).sub(pairs.select(1, 0)).mul_(beta).sigmoid_();
  const Tensor scales = new_rows(pairs, 2, DType::kF32);
  scales.select(1, 0).copy_(slopes.mul_(beta / static_cast<double>(pairs.size(0))));
  scales.select(1, 1).copy_(slopes.neg_());
  return scales.flatten();
}

}  // namespace headrace
