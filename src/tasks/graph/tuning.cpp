#include "tasks/graph/tuning.h"

#include "tasks/graph/data/pipeline.h"

namespace headrace::graph {
namespace {

constexpr int64_t kScoresInARun = 20;
constexpr int64_t kPatience = 5;  // So many scores with no gain end a run.

// Factors of the usual penalty and rate. Features with large rows want more of the one, and less of
// the other.
constexpr std::array<std::pair<double, double>, 5> kFactors = {
    {{1, 1}, {8, 1}, {32, 1}, {8, 0.2}, {32, 0.2}}};

std::vector<Tuning> candidates_around(const Tuning& usual, const GraphOptions& options) {
  std::vector<Tuning> all;
  for (const auto& [more, less] : kFactors) {
    const Tuning own{options.l2.value_or(usual.l2 * more),
                     usual.learning_rate * (options.has_usual_rate ? less : 1), usual.steps};
    const auto is_same = [&](const Tuning& other) {
      return other.l2 == own.l2 && other.learning_rate == own.learning_rate;
    };
    if (std::ranges::none_of(all, is_same)) all.push_back(own);
  }
  return all;
}

// Returns its lowest loss, and cuts its steps to there.
double try_out(Tuning& candidate, const Batches::Source& source, NodeTrainer& trainer,
               Reporter& reporter) {
  const int64_t steps = candidate.steps;
  const int64_t every = std::max<int64_t>(steps / kScoresInARun, 1);
  const LearningRate rate{candidate.learning_rate, source.options.decay,
                          source.options.warmup_steps, steps};
  Batches training(source, Split::kTrain);
  Batches held_out(source, Split::kValid);
  trainer.initialise(source.device);
  Pipeline<Batch> pipeline(0, steps, std::bind_front(&Batches::make, &training), trainer.inputs());
  double lowest = INFINITY;
  for (int64_t step = 1, updates = 0; step <= std::min(steps, candidate.steps + kPatience * every);
       ++step) {
    const auto report = [&](double /*within*/) {
      reporter.progress_or_stop(static_cast<double>(step) / static_cast<double>(steps));
    };
    report(0);
    const auto [batch, rows] = pipeline.next(source.device);
    const AdamWStep update{.step = updates + 1, .learning_rate = rate.at(step)};
    updates += trainer.train(*batch, rows, step, update, candidate.l2).skipped ? 0 : 1;
    if (step % every != 0) continue;
    if (const double loss = trainer.score(held_out, report).loss(); loss < lowest) {
      lowest = loss;
      candidate.steps = step;
    }
  }
  return lowest;
}

}  // namespace

Tuning tune(const Batches::Source& source, NodeTrainer& trainer, const Tuning& usual,
            Reporter& reporter) {
  reporter.begin("tune");
  std::vector<Tuning> candidates = candidates_around(usual, source.options);
  std::vector<double> losses;
  for (Tuning& candidate : candidates) {
    reporter.narrow_to(std::ssize(losses), std::ssize(candidates));
    losses.push_back(try_out(candidate, source, trainer, reporter));
  }
  return candidates[std::ranges::min_element(losses) - losses.begin()];
}

}  // namespace headrace::graph
