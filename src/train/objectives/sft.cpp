// Supervised fine-tuning: the mean cross-entropy of all labels.

#include "train/objectives/objective.h"

namespace headrace {
namespace {

class Sft final : public Objective {
 public:
  // Dividing by the labels of the whole step makes the gradient the same for any split.
  Coefficients coefficients(const Scores& scores) const override {
    return {1 / static_cast<float>(scores.labels)};
  }

  Loss loss(const Scores& scores) const override {
    return {scores.cross_entropy, scores.labels, scores.labels};
  }
};

}  // namespace

std::unique_ptr<const Objective> make_sft(const ObjectiveOptions& /*options*/) {
  return std::make_unique<Sft>();
}

}  // namespace headrace
