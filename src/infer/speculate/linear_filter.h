#pragma once

#include <algorithm>
#include <array>
#include <numeric>

namespace headrace {

// A Kalman filter for the weights of a linear function that drifts. It learns fast while it knows
// little, and one odd observation does not move it far once it knows more.
template <size_t Size>
class LinearFilter {
 public:
  using Vector = std::array<double, Size>;

  LinearFilter(const Vector& prior, const Vector& deviations)
      : prior_(prior), mean_(prior), deviations_(deviations) {
    for (size_t i = 0; i < Size; ++i) covariance_[i][i] = deviations[i] * deviations[i];
  }

  const Vector& weights() const { return mean_; }
  double predict(const Vector& features) const { return dot(mean_, features); }

  // From the slope and the curvature of an observation's log-likelihood in the prediction.
  void update(const Vector& features, double slope, double curvature) {
    Vector spread;
    for (size_t i = 0; i < Size; ++i) spread[i] = dot(covariance_[i], features);
    const double damping = 1 / (1 + curvature * dot(spread, features));
    for (size_t i = 0; i < Size; ++i) {
      mean_[i] += spread[i] * slope * damping;
      for (size_t j = 0; j < Size; ++j) {
        covariance_[i][j] -= spread[i] * spread[j] * curvature * damping;
      }
    }
  }

  // Moves this share of the way back to the prior.
  void forget(double share) {
    for (size_t i = 0; i < Size; ++i) {
      mean_[i] += share * (prior_[i] - mean_[i]);
      for (double& value : covariance_[i]) value *= 1 - share;
      covariance_[i][i] += share * deviations_[i] * deviations_[i];
    }
  }

  // One weight may have moved by about this much.
  void loosen(size_t weight, double deviation) {
    covariance_[weight][weight] += deviation * deviation;
  }

 private:
  static double dot(const Vector& a, const Vector& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  Vector prior_;
  Vector mean_;
  Vector deviations_;
  std::array<Vector, Size> covariance_{};
};

}  // namespace headrace
