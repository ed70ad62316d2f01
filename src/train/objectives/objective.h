#pragma once

#include <map>
#include <memory>

#include "io/json.h"
#include "ops/tensor.h"

namespace headrace {

struct ObjectiveOptions {
  std::string name = "sft";
  double beta = 0.1;  // How strongly the model is tied to its reference.
  double desirable_weight = 1;
  double undesirable_weight = 1;
};

// What a pass has found of a batch.
struct Scores {
  int64_t labels = 0;
  double cross_entropy = 0;  // The sum over them. It is known only once the pass has ended.
  // Doubles, one for each example, if the objective needs them. A gain is the log-probability of
  // the example's labels, less its reference.
  Tensor gains;
  Tensor marks;
  double mismatched_gain = 0;  // The mean of the examples' mismatches.
};

// Sums over some examples, so that those of several batches add up.
struct Loss {
  double sum = 0;
  int64_t count = 0;  // Of what the loss is a mean over.
  int64_t labels = 0;
  std::map<std::string, double> others;  // For the objective's metrics.

  double mean() const { return sum / static_cast<double>(count); }
  Loss& operator+=(const Loss& other);
};

// What a token's cross-entropy is multiplied by to give the gradient of the mean loss.
struct Coefficients {
  float of_all = 1;
  Tensor of_examples;  // fp32, or absent.
};

// Turns log-probabilities into a loss, its gradient and its metrics. It holds no state. A new one
// is a file in this folder, and a line in make_objective.
class Objective {
 public:
  struct Needs {
    int64_t group_size = 1;  // So many consecutive examples stay in one step.
    // Each example's log-probability under the starting model. No gradient is then known before the
    // whole batch is scored, so the head is swept twice.
    bool references = false;
    bool marks = false;  // A number that the data gives each example.
    // Each example's prompt with another's answer. They are scored before a step, and not trained.
    bool mismatches = false;
  };

  virtual ~Objective() = default;

  virtual Needs needs() const { return {}; }
  // The options that it uses, by their flags.
  virtual Json recipe() const { return Json::object(); }
  // It runs within a pass, so it must not wait for the device that the scores are on.
  virtual Coefficients coefficients(const Scores& scores) const = 0;
  // Of scores on the host.
  virtual Loss loss(const Scores& scores) const = 0;
  // Apart from the loss, under the names that metrics.jsonl gives them.
  virtual Json metrics(const Loss& /*loss*/) const { return Json::object(); }
};

std::unique_ptr<const Objective> make_objective(const ObjectiveOptions& options);

std::unique_ptr<const Objective> make_sft(const ObjectiveOptions& options);
std::unique_ptr<const Objective> make_dpo(const ObjectiveOptions& options);
std::unique_ptr<const Objective> make_kto(const ObjectiveOptions& options);

}  // namespace headrace
