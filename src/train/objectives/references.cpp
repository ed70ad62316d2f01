#include "train/objectives/references.h"

#include <algorithm>

namespace headrace {

References::References(const RunFolder& folder, uint64_t key, Dataset& train_data,
                       Dataset& eval_data, BatchCursor training, int64_t steps,
                       int64_t batch_tokens)
    : train_data_(train_data),
      eval_data_(eval_data),
      training_(training),
      steps_(steps),
      batch_tokens_(batch_tokens) {
  train_data.use_references(folder.references(false), key);
  if (eval_data.groups() > 0) eval_data.use_references(folder.references(true), key);
  for_each_missing([this](Dataset&, std::span<const int64_t>) { ++missing_batches_; });
}

// In the batches of the first epoch, so that on any device the first step's rewards are zero.
void References::for_each_missing(
    const std::function<void(Dataset&, std::span<const int64_t>)>& use) const {
  const auto walk = [&](Dataset& data, BatchCursor cursor, int64_t steps) {
    for (; steps > 0 && cursor.taken() < data.groups(); --steps) {
      const std::vector<int64_t> indices = cursor.advance();
      for (const std::vector<int64_t>& batch : {indices, data.mismatch(indices)}) {
        if (std::ranges::any_of(batch, std::bind_front(&Dataset::lacks_reference, &data))) {
          use(data, batch);
        }
      }
    }
  };
  walk(train_data_, training_, steps_);
  walk(eval_data_, {eval_data_, batch_tokens_, std::nullopt}, INT64_MAX);
}

void References::compute(Trainer& trainer, Reporter& reporter) const {
  reporter.begin("reference");
  int64_t done = 0;
  for_each_missing([&](Dataset& data, std::span<const int64_t> indices) {
    reporter.narrow_to(done++, missing_batches_);
    Batch batch;
    for (const int64_t index : indices) batch.push_back(data.read_tokens(index));
    const std::vector<double> values = trainer.log_probabilities(batch);
    for (size_t i = 0; i < indices.size(); ++i) data.set_reference(indices[i], values[i]);
  });
  reporter.begin("load");
}

}  // namespace headrace
