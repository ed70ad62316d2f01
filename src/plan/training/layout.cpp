#include "plan/training/layout.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "base/sizes.h"
#include "plan/training/sample.h"

namespace headrace {
namespace {

void add_calls(Layout& layout, const Model& model, int32_t sampled_experts) {
  const Ranks& ranks = layout.shape.ranks;
  for (int32_t stage = 0; stage < model.stage_count(); ++stage) {
    Split split{.whole_head = layout.shape.whole_head,
                .pools_rows = ranks.splits_experts,
                .end_expert = sampled_experts};
    if (const auto router = model.stage(stage).router(); router && ranks.splits_experts) {
      split.first_expert = first_expert_of(ranks.own, ranks, router->experts);
      split.end_expert = first_expert_of(ranks.own + 1, ranks, router->experts);
    }
    layout.add_calls(model, stage, split);
  }
  std::vector<bool> seen(model.parameters.size());
  for (StageCall& call : layout.calls) {
    for (const ParameterId id : call.parameters) {
      if (!seen[id] && id >= layout.frozen_count) call.firsts.push_back(id);
      seen[id] = true;
    }
    if (call.kind != Call::Kind::kExperts) continue;
    call.repeats =
        std::max(1.0 * model.stage(call.stage).router().value().experts / sampled_experts, 1.0);
  }
}

// What a rank's entries are sized by.
Parameter shard_of(Parameter parameter, const Shard& shard) {
  if (shard.values == parameter.size()) return parameter;
  parameter.name = parameter.label();
  parameter.shape = {parameter.tensor_rows = shard.values};
  parameter.first_row = 0;
  parameter.stacked = false;
  return parameter;
}

ParameterEntries add_absent_entries(Layout& layout) {
  const EntryId id = layout.add_entry(Purpose::kFile, {"another rank's", Home::kNone, 1, 1});
  return {.source = id, .weights = id, .record = id, .state = id, .gradient = id};
}

// Finds what is to be gathered and reduced, and the gradients that last from stage to stage.
void add_sums(Layout& layout, const Model& model) {
  std::vector<int32_t> last_stages(model.parameters.size(), -1);
  for (StageCall& call : layout.calls) {
    for (const ParameterId id : call.parameters) {
      ParameterEntries& own = layout.parameters[id];
      if (own.travels) {
        call.gathered_bytes += round_up(model.parameters[id].bytes(layout.shape.format.precision),
                                        Layout::kGatherAlignment);
      }
      const int32_t last_stage = std::exchange(last_stages[id], call.stage);
      if (id < layout.frozen_count || last_stage == call.stage) continue;
      if (layout.shape.ranks.count > 1) call.reduced.push_back(id);
      if (last_stage < 0 || own.sink || own.values == 0) continue;
      const int64_t bytes = own.values * 4;
      own.sink = layout.add_entry(
          Purpose::kGradients, {model.parameters[id].label() + " sum", Home::kRam, bytes, bytes});
    }
  }
}

ParameterEntries add_parameter_entries(Layout& layout, const Parameter& parameter, bool is_frozen,
                                       bool saves) {
  const StateFormat& format = layout.shape.format;
  const std::string name = parameter.label();
  const int64_t size = parameter.size();
  const int64_t slice = std::min(size, layout.slice_values);
  const auto sliced = [&](const char* what, Purpose purpose, Home home, const auto& bytes_of) {
    return layout.add_entry(
        purpose, {name + what, home, size / slice * bytes_of(slice) + bytes_of(size % slice),
                  bytes_of(slice), static_cast<int32_t>(ceil_div(size, slice))});
  };
  ParameterEntries own = layout.add_weights(parameter, layout.slice_values);
  if (is_frozen) return own;
  own.record = sliced(" record", Purpose::kFile, saves ? Home::kFile : Home::kNone,
                      [&](int64_t values) { return record_bytes(values, format); });
  own.state = sliced(" state", Purpose::kOptimizer, Home::kRam,
                     [&](int64_t values) { return format.bytes(values); });
  const int64_t bytes = layout.entries[own.weights].bytes;
  own.gradient =
      layout.add_entry(Purpose::kGradients, {name + " gradient", Home::kRam, bytes, bytes});
  own.starts_blank = !format.keeps_low_halves() || parameter.stored_type() == DType::kBF16;
  return own;
}

void add_parameters(Layout& layout, const Model& model, bool saves, int32_t sampled_experts) {
  const StepShape& shape = layout.shape;
  const std::vector<ParameterId> alike = representatives(model, sampled_experts);
  std::vector<int32_t> copies(alike.size());
  for (const ParameterId id : alike) ++copies[id];
  const auto absent = shape.ranks.count > 1 ? add_absent_entries(layout) : ParameterEntries();
  layout.copies.resize(layout.entries.size(), 1);
  for (ParameterId id = 0; id < std::ssize(alike); ++id) {
    const Shard shard = (*layout.shards)[id].of(shape.ranks.own);
    ParameterEntries own = copies[id] == 0 ? layout.parameters[alike[id]] : absent;
    if (shard.values == 0) copies[id] = 0;
    if (copies[id] > 0) {
      own = add_parameter_entries(layout, shard_of(model.parameters[id], shard),
                                  id < layout.frozen_count, saves);
    }
    own.copies = copies[id];
    own.first_value = shard.first;
    own.first_slice = shard.first / layout.slice_values;
    own.values = shard.values;
    own.travels = (*layout.shards)[id].travels;
    layout.parameters.push_back(own);
    layout.copies.resize(layout.entries.size(), copies[id]);
  }
}

EntryId add_activation(Layout& layout, const std::string& name, int64_t width, DType dtype,
                       bool is_pooled = false) {
  const StepShape& shape = layout.shape;
  const int64_t token_bytes = width * size_of(dtype) * (is_pooled ? shape.ranks.count : 1);
  layout.pooled.resize(layout.entries.size());
  layout.pooled.push_back(is_pooled);
  return layout.add_entry(Purpose::kActivations,
                          {name, Home::kRam, shape.step_tokens * token_bytes,
                           shape.micro_batch_tokens() * token_bytes, shape.max_micro_batches()});
}

void add_stages(Layout& layout, const Model& model) {
  std::map<std::pair<std::string, int64_t>, EntryId> shared;
  const auto add = [&](const Stage& stage, const Edge& edge, bool is_shared) {
    const auto make = [&](const std::string& owner) {
      return add_activation(
          layout, owner + " " + edge.name, edge.width, edge.dtype(layout.precision),
          layout.shape.ranks.splits_experts && edge.pooling != Edge::Pooling::kNone);
    };
    if (!is_shared) return make(stage.name());
    const auto [found, is_new] = shared.try_emplace({edge.name, edge.width});
    if (is_new) found->second = make("shared");
    return found->second;
  };
  for (const StageCall& call : layout.calls) {
    const Stage& stage = model.stage(call.stage);
    if (call.is_first) {
      const bool follows_rebuilt = layout.follows_rebuilt(call.stage);
      Layout::StageEntries& own = layout.stages.emplace_back();
      if (stage.has_input()) own.input = add(stage, {"input", model.hidden}, follows_rebuilt);
      own.edges = stage.edges();
      own.ids.resize(own.edges.size());
      own.is_rebuilt = layout.shape.halves_inputs && own.input && !follows_rebuilt &&
                       call.kind == Call::Kind::kWhole && call.stage + 1 < std::ssize(model.blocks);
      own.bypasses = stage.bypasses();
    }
    Layout::StageEntries& own = layout.stages.back();
    for (const std::vector<EdgeUse>* uses : {&call.forward, &call.backward}) {
      for (const EdgeUse& use : *uses) {
        if (use.edge < 0 || own.ids[use.edge]) continue;
        const Edge& edge = own.edges[use.edge];
        const EntryId id = add(stage, edge, own.is_rebuilt || edge.life == Edge::Life::kPassing);
        own.ids[use.edge] = id;
        if (edge.life == Edge::Life::kSaved) own.saved.push_back(id);
      }
    }
  }
}

void add_bypasses(Layout& layout, const Model& model) {
  layout.bypasses.resize(model.bypass_widths.size());
  for (int32_t stage = 0; stage < std::ssize(layout.stages); ++stage) {
    for (const auto [id, writes] : layout.stages[stage].bypasses) {
      Layout::BypassEntries& own = layout.bypasses[id];
      if (!writes) {
        if (own.first_reader == 0) own.first_reader = stage;
        own.last_reader = stage;
        continue;
      }
      const std::string name = fmt::format("{} bypass {}", model.stage(stage).name(), id);
      own.value = add_activation(layout, name, model.bypass_widths[id], layout.precision);
      if (stage < layout.first_backward_stage) continue;
      own.gradient =
          add_activation(layout, name + " gradient", model.bypass_widths[id], layout.precision);
    }
  }
}

}  // namespace

// Any two neighbouring micro-batches together hold more than the even share.
int32_t StepShape::max_micro_batches() const {
  return static_cast<int32_t>(2 * ceil_div(step_tokens, micro_batch_tokens()) - 1);
}

// Large enough that a step has few actions, and a small part of the largest stage.
int64_t slice_values_of(const Model& model) {
  int64_t largest = 0;
  for (const Parameter& parameter : model.trained()) largest = std::max(largest, parameter.size());
  const auto share = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(largest / 16)));
  return std::clamp(share, int64_t{1} << 20, int64_t{1} << 24);
}

Layout make_layout(const Model& model, const StepShape& shape, bool saves,
                   int32_t sampled_experts) {
  Layout layout{{shape.format.precision, shape.format.moments}, shape, slice_values_of(model)};
  layout.frozen_count = model.frozen_count();
  layout.shards = std::make_shared<const std::vector<ParameterShards>>(
      deal_shards(model, shape.ranks, layout.slice_values));
  layout.shape.adapter_rank = model.adapter_rank();
  layout.shape.has_quantised = model.has_quantised();
  add_parameters(layout, model, saves, sampled_experts);
  add_calls(layout, model, sampled_experts);
  layout.first_backward_stage =
      std::ranges::find_if(layout.calls, [&](const StageCall& call) {
        return !call.firsts.empty() || model.stage(call.stage).has_input();
      })->stage;
  add_sums(layout, model);
  add_stages(layout, model);
  add_bypasses(layout, model);
  layout.d_hidden = add_activation(layout, "hidden gradient", model.hidden, layout.precision);
  layout.copies.resize(layout.entries.size(), 1);
  layout.remote.resize(layout.entries.size());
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
