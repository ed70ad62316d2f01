#include "models/adapters/adapter.h"

#include <fmt/format.h>

#include "base/random.h"

namespace headrace {

void Adapter::apply(std::span<const ParameterId> ids, Weights& weights, const Reach& reach,
                    const Dropout& noise) const {
  for (const ParameterId id : ids) {
    const auto found = changes.find(id);
    if (found == changes.end()) continue;
    const Change& change = found->second;
    if (change.whole != kNoParameter) {
      weights.set(id, weights[change.whole]);
      continue;
    }
    weights.adapt(id, {.reach = reach,
                       .up = weights[change.up],
                       .down = weights[change.down],
                       .scale = change.scale,
                       .dropout = {noise.rate, random_bits(noise.key, id), noise.first_token},
                       .replacements = weights[change.replacements],
                       .runs = change.runs});
  }
}

std::string Adapter::describe() const {
  std::string text;
  for (const auto& [id, change] : changes) {
    text += fmt::format("{}:{}", id, change.scale);
    for (const RowRun& run : change.runs) {
      text += fmt::format(",{}+{}@{}", run.row, run.count, run.place);
    }
    text += ' ';
  }
  return text;
}

}  // namespace headrace
