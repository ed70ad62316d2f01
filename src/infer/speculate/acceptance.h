#pragma once

#include "infer/speculate/draft.h"

namespace headrace {

// How likely a drafted token is to be accepted: a logistic regression on its evidence, which learns
// from every step, plus a bias for each sequence. It also learns from tokens that were not
// verified, so it finds out for nothing when n-grams would pay again.
class Acceptance {
 public:
  // With `chains_only`, no node but the likeliest of its siblings has any reach.
  explicit Acceptance(bool chains_only) : chains_only_(chains_only) {}

  double chance(const Evidence& evidence, const Sequence& sequence) const;
  // Sets each node's chance and reach.
  void rate(Draft& draft) const;
  // Once the step's tokens are in the sequence.
  void learn(const Draft& draft);

 private:
  using Filter = LinearFilter<4>;

  static Filter::Vector features_of(const Evidence& evidence);

  bool chains_only_;
  // Without a model's belief, and with one. The priors matter only for the first few answers.
  std::array<Filter, 2> filters_ = {Filter({-3.0, 0.9, 1.7, 0.3}, {0.5, 0.2, 0.4, 0.2}),
                                    Filter({-0.2, 0.8, 0.5, 0.1}, {0.5, 0.3, 0.2, 0.1})};
};

}  // namespace headrace
