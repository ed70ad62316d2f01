#include "plan/layout.h"

#include <numeric>

#include "base/sizes.h"
#include "ops/optimizer.h"

namespace headrace {

// Any two neighbouring micro-batches together hold more than the even share.
int32_t StepShape::max_micro_batches() const {
  return static_cast<int32_t>(2 * ceil_div(step_tokens, micro_batch_tokens) - 1);
}

Layout make_layout(const Model& model, const StepShape& shape, int32_t first_saving_stage) {
  Layout layout;
  // `items` things of `item_bytes` each, in parts of at most `part_items`.
  const auto add = [&](std::string name, Purpose purpose, int64_t item_bytes, int64_t items,
                       int64_t part_items) {
    const bool per_token = purpose == Purpose::kActivations;
    layout.entries.push_back(
        {.name = std::move(name),
         .home = purpose == Purpose::kSource ? Home::kSource : Home::kRam,
         .bytes = items * item_bytes,
         .part_bytes = std::min(items, part_items) * item_bytes,
         .max_parts = per_token ? shape.max_micro_batches()
                                : static_cast<int32_t>(ceil_div(items, part_items))});
    layout.purposes.push_back(purpose);
    return static_cast<EntryId>(layout.entries.size() - 1);
  };
  const auto add_activation = [&](std::string name, int64_t width, DType dtype) {
    return add(std::move(name), Purpose::kActivations, width * size_of(dtype), shape.step_tokens,
               shape.micro_batch_tokens);
  };

  const int64_t value_bytes = size_of(shape.precision);
  for (const Parameter& parameter : model.parameters) {
    const int64_t size = parameter.size();
    const int64_t source_bytes = size_of(parameter.source.dtype.value_or(DType::kBF16));
    layout.parameters.push_back(
        {.source = add(parameter.name + " source", Purpose::kSource, source_bytes, size,
                       Layout::kSliceValues),
         .weights = add(parameter.name, Purpose::kWeights, value_bytes, size, size),
         .gradient =
             add(parameter.name + " gradient", Purpose::kGradients, value_bytes, size, size),
         .state = add(parameter.name + " state", Purpose::kOptimizer,
                      adamw_state_bytes(shape.precision), size, Layout::kSliceValues)});
    Entry& source = layout.entries[layout.parameters.back().source];
    source.source = parameter.source.file;
    source.source_offset = parameter.source.offset;
  }

  for (int32_t index = 0; index < model.stage_count(); ++index) {
    const std::string& name = model.stage(index).name();
    Layout::StageEntries& stage = layout.stages.emplace_back();
    if (index > 0) stage.input = add_activation(name + " input", model.hidden, shape.precision);
    if (index < first_saving_stage || index == std::ssize(model.blocks)) continue;
    for (const SavedTensor& saved : model.blocks[index]->saved()) {
      stage.saved.push_back(
          add_activation(name + " " + saved.name, saved.width, saved.dtype(shape.precision)));
    }
  }
  layout.d_hidden = add_activation("hidden gradient", model.hidden, shape.precision);
  return layout;
}

std::vector<size_t> split_micro_batches(std::span<const int64_t> lengths, int64_t limit) {
  const int64_t total = std::reduce(lengths.begin(), lengths.end());
  const int64_t share = ceil_div(total, ceil_div(total, limit));
  std::vector<size_t> firsts{0};
  int64_t tokens = 0;
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (tokens >= share || (tokens > 0 && tokens + lengths[i] > limit)) {
      firsts.push_back(i);
      tokens = 0;
    }
    tokens += lengths[i];
  }
  firsts.push_back(lengths.size());
  return firsts;
}

}  // namespace headrace
