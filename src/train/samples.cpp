#include "train/samples.h"

#include "infer/engine.h"

namespace headrace {

ServingJob SamplePrompts::job(const Model& model, DType precision, int64_t sequences) const {
  constexpr int64_t kSampleStepTokens = 256;
  int64_t longest = 0;
  for (const Request& request : requests) {
    longest = std::max(
        longest, std::ssize(request.prompt) + std::min(request.max_tokens, model.max_positions));
  }
  ServingJob job{precision, std::min(longest, model.max_positions), kSampleStepTokens,
                 std::min(sequences, std::ssize(requests))};
  job.media_rows = 0;
  for (const Request& request : requests) {
    std::vector<Medium> media = request.media;
    place_media(model.encoders, media, std::ssize(request.prompt), model.media_refusal);
    for (const Medium& medium : media) job.media_rows = std::max(*job.media_rows, medium.rows);
  }
  return job;
}

// An engine lasts for one evaluation, so no block outlives the weights that made it.
std::vector<Output> SamplePrompts::answer(ModelRuntime& weights, const ServingPlan& plan,
                                          Reporter& reporter, bool may_stop) const {
  Engine engine(weights, plan);
  double most_tokens = 0;
  for (RequestId id = 0; id < std::ssize(requests); ++id) {
    Request request = requests[id];
    if (!weights.model().adapters.empty()) request.adapter = 0;
    most_tokens += static_cast<double>(request.max_tokens);
    engine.add(id, std::move(request));
  }
  std::vector<Output> answers(requests.size());
  for (double tokens = 0; engine.has_requests();) {
    for (Output& output : engine.step()) {
      tokens += static_cast<double>(output.tokens.size());
      Output& answer = answers[output.id];
      std::ranges::move(output.tokens, std::back_inserter(answer.tokens));
      answer.finish = output.finish;
      answer.error = std::move(output.error);
    }
    may_stop ? reporter.progress_or_stop(tokens / most_tokens)
             : reporter.progress(tokens / most_tokens);
  }
  return answers;
}

}  // namespace headrace
