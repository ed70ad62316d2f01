#include "infer/speculate/pass_costs.h"

#include <cmath>
#include <numbers>

namespace headrace {
namespace {

// All are of logarithms.
constexpr double kLevelDrift = 0.03;  // In a step.
constexpr double kTypicalNoise = 0.06;
constexpr double kOtherNoise = 0.3;
constexpr double kLargestSurprise = 0.4;
constexpr double kLeastDoubling = 0.01;
// A size that has looked too dear is not measured again until this has made it look cheaper.
constexpr double kForgetting = 1e-3;

// Past the line's last point, every row costs the same.
double times_the_last(int64_t rows) { return std::max(static_cast<double>(rows) / 512, 1.0); }

}  // namespace

PassCosts::Filter PassCosts::prior_from(std::span<const double> guesses) {
  Filter::Vector means{};
  Filter::Vector deviations{};
  for (size_t i = 0; i < means.size(); ++i) {
    means[i] = std::log(i == 0 ? guesses[0] : guesses[i] / guesses[i - 1]);
    deviations[i] = i == 0 ? 1 : 0.05 + 0.03 * static_cast<double>(i);
  }
  return {means, deviations};
}

PassCosts::PassCosts(std::span<const double> guesses) : filter_(prior_from(guesses)) {}

PassCosts::Filter::Vector PassCosts::features_of(int64_t rows) {
  Filter::Vector features{1};
  for (size_t i = 1; i < features.size(); ++i) {
    features[i] = std::clamp(static_cast<double>(rows) / (1 << (i - 1)) - 1, 0.0, 1.0);
  }
  return features;
}

double PassCosts::seconds(int64_t rows) const {
  const Filter::Vector& weights = filter_.weights();
  const Filter::Vector features = features_of(rows);
  double total = weights[0];
  for (size_t i = 1; i < weights.size(); ++i) {
    total += features[i] * std::clamp(weights[i], kLeastDoubling, std::numbers::ln2);
  }
  return std::exp(total) * times_the_last(rows);
}

void PassCosts::add(int64_t rows, double seconds, bool is_typical) {
  const Filter::Vector features = features_of(rows);
  double surprise =
      std::log(std::max(seconds, 1e-9) / times_the_last(rows)) - filter_.predict(features);
  if (is_measured_) surprise = std::clamp(surprise, -kLargestSurprise, kLargestSurprise);
  const double noise = is_typical ? kTypicalNoise : kOtherNoise;
  filter_.update(features, surprise / (noise * noise), 1 / (noise * noise));
  filter_.forget(kForgetting);
  filter_.loosen(0, kLevelDrift);
  is_measured_ = is_measured_ || is_typical;
}

}  // namespace headrace
