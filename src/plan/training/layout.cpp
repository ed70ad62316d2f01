#include "plan/training/layout.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "base/sizes.h"
#include "plan/training/sample.h"

namespace headrace {
namespace {

std::vector<ExpertCall> own_calls(const ExpertBlock& experts, const Ranks& ranks) {
  std::vector<ExpertCall> calls;
  for (ExpertCall call : experts.calls()) {
    if (ranks.splits_experts && call.kind == ExpertCall::Kind::kExperts) {
      call.first = std::max(call.first, first_expert_of(ranks.own, ranks, experts.shape().experts));
      call.end = std::min(call.end, first_expert_of(ranks.own + 1, ranks, experts.shape().experts));
      if (call.first >= call.end) continue;
    }
    calls.push_back(call);
  }
  return calls;
}

// A table's tiles are visited one by one, but for those of a whole head.
std::vector<Layout::Visit> list_visits(const Model& model, const StepShape& shape,
                                       int32_t sampled_experts) {
  std::vector<Layout::Visit> visits;
  std::vector<bool> seen(model.parameters.size());
  for (int32_t index = 0; index < model.stage_count(); ++index) {
    const Stage& stage = model.stage(index);
    const ExpertBlock* experts = as_experts(stage);
    const auto add = [&](const Tiles& tiles, std::optional<ExpertCall> call = std::nullopt) {
      Layout::Visit& visit = visits.emplace_back(Layout::Visit{
          index, tiles, call ? experts->parameters_of(*call) : stage.parameters(), {}, call});
      for (const Tile& tile : tiles) visit.parameters.push_back(tile.id);
      visit.parameters = model.with_adapters(std::move(visit.parameters));
      for (const ParameterId id : visit.parameters) {
        if (!seen[id] && id >= model.frozen_count()) visit.firsts.push_back(id);
        seen[id] = true;
      }
    };
    if (experts != nullptr) {
      for (const ExpertCall& call : own_calls(*experts, shape.ranks)) {
        if (call.first >= sampled_experts) continue;
        add({}, call);
        if (call.end == 0) continue;
        visits.back().repeats = std::max(1.0 * experts->shape().experts / sampled_experts, 1.0);
      }
    } else if (stage.table().empty() || (shape.whole_head && &stage == model.head.get())) {
      add(stage.table());
    } else {
      for (const Tile& tile : stage.table()) add({tile});
    }
  }
  return visits;
}

EntryId add_entry(Layout& layout, Purpose purpose, Entry entry) {
  layout.entries.push_back(std::move(entry));
  layout.purposes.push_back(purpose);
  layout.copies.push_back(1);
  layout.remote.push_back(false);
  layout.pooled.push_back(false);
  return static_cast<EntryId>(layout.entries.size() - 1);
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

Layout::ParameterEntries add_absent_entries(Layout& layout) {
  const EntryId id = add_entry(layout, Purpose::kFile, {"another rank's", Home::kNone, 1, 1});
  return {id, id, id, id, id};
}

// Finds what is to be gathered and reduced, and the gradients that last from stage to stage.
void add_sums(Layout& layout, const Model& model) {
  std::vector<int32_t> last_stages(model.parameters.size(), -1);
  for (Layout::Visit& visit : layout.visits) {
    for (const ParameterId id : visit.parameters) {
      Layout::ParameterEntries& own = layout.parameters[id];
      if (own.travels) {
        visit.gathered_bytes += round_up(model.parameters[id].bytes(layout.shape.format.precision),
                                         Layout::kGatherAlignment);
      }
      const int32_t last_stage = std::exchange(last_stages[id], visit.stage);
      if (id < layout.frozen_count || last_stage == visit.stage) continue;
      if (layout.shape.ranks.count > 1) visit.reduced.push_back(id);
      if (last_stage < 0 || own.sink || own.values == 0) continue;
      const int64_t bytes = own.values * 4;
      own.sink = add_entry(layout, Purpose::kGradients,
                           {model.parameters[id].label() + " sum", Home::kRam, bytes, bytes});
    }
  }
}

Layout::ParameterEntries add_parameter_entries(Layout& layout, const Parameter& parameter,
                                               bool is_frozen, bool saves) {
  const StateFormat& format = layout.shape.format;
  const std::string name = parameter.label();
  const int64_t size = parameter.size();
  const int64_t slice = std::min(size, layout.slice_values);
  const auto sliced = [&](const char* what, Purpose purpose, Home home, const auto& bytes_of) {
    return add_entry(layout, purpose,
                     {name + what, home, size / slice * bytes_of(slice) + bytes_of(size % slice),
                      bytes_of(slice), static_cast<int32_t>(ceil_div(size, slice))});
  };
  const int64_t bytes = parameter.bytes(format.precision);
  const EntryId source =
      add_entry(layout, Purpose::kFile, source_entry(parameter, layout.slice_values));
  const Entry weights{name, Home::kRam, bytes, bytes, 1, parameter.file_pieces()};
  if (is_frozen) {
    return {.source = source,
            .weights = add_entry(layout, Purpose::kWeights, weights),
            .starts_blank = true};
  }
  return {.source = source,
          .record = sliced(" record", Purpose::kFile, saves ? Home::kFile : Home::kNone,
                           [&](int64_t values) { return record_bytes(values, format); }),
          .state = sliced(" state", Purpose::kOptimizer, Home::kRam,
                          [&](int64_t values) { return format.bytes(values); }),
          .weights = add_entry(layout, Purpose::kWeights, weights),
          .gradient = add_entry(layout, Purpose::kGradients,
                                {name + " gradient", Home::kRam, bytes, bytes}),
          .starts_blank = !format.keeps_low_halves() || parameter.stored_type() == DType::kBF16};
}

void add_parameters(Layout& layout, const Model& model, bool saves, int32_t sampled_experts) {
  const StepShape& shape = layout.shape;
  const std::vector<ParameterId> stand_ins = representatives(model, sampled_experts);
  std::vector<int32_t> copies(stand_ins.size());
  for (const ParameterId id : stand_ins) ++copies[id];
  const auto absent =
      shape.ranks.count > 1 ? add_absent_entries(layout) : Layout::ParameterEntries();
  for (ParameterId id = 0; id < std::ssize(stand_ins); ++id) {
    const auto first_entry = std::ssize(layout.entries);
    const Shard shard = (*layout.shards)[id].of(shape.ranks.own);
    Layout::ParameterEntries own = copies[id] == 0 ? layout.parameters[stand_ins[id]] : absent;
    if (shard.values == 0) copies[id] = 0;
    if (copies[id] > 0) {
      own = add_parameter_entries(layout, shard_of(model.parameters[id], shard),
                                  id < layout.frozen_count, saves);
    }
    own.copies = copies[id];
    own.first_value = shard.first;
    own.values = shard.values;
    own.travels = (*layout.shards)[id].travels;
    layout.parameters.push_back(own);
    std::fill(layout.copies.begin() + first_entry, layout.copies.end(), copies[id]);
  }
}

void add_bypasses(Layout& layout, const Model& model,
                  const std::function<EntryId(const std::string&, int64_t)>& add) {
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
      own.value = add(name, model.bypass_widths[id]);
      if (stage < layout.first_backward_stage) continue;
      own.gradient = add(name + " gradient", model.bypass_widths[id]);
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

Entry source_entry(const Parameter& parameter, int64_t slice_values) {
  const int64_t slice_bytes = parameter.slice_bytes(slice_values);
  return {parameter.label() + " source",
          parameter.initialise ? Home::kNone : Home::kFile,
          parameter.stored_bytes(),
          slice_bytes,
          static_cast<int32_t>(ceil_div(parameter.stored_bytes(), slice_bytes)),
          parameter.file_pieces()};
}

Layout make_layout(const Model& model, const StepShape& shape, bool saves,
                   int32_t sampled_experts) {
  Layout layout{.shape = shape,
                .slice_values = slice_values_of(model),
                .frozen_count = model.frozen_count(),
                .visits = list_visits(model, shape, sampled_experts)};
  layout.shards = std::make_shared<const std::vector<ParameterShards>>(
      deal_shards(model, shape.ranks, layout.slice_values));
  layout.shape.adapter_rank = model.adapter_rank();
  layout.shape.has_quantised = model.has_quantised();
  add_parameters(layout, model, saves, sampled_experts);
  const bool trains_embedding = std::ranges::any_of(layout.visits, [](const Layout::Visit& visit) {
    return visit.stage == 0 && !visit.firsts.empty();
  });
  layout.first_backward_stage = trains_embedding ? 0 : 1;
  add_sums(layout, model);

  bool pools = false;
  const auto add_activation = [&](std::string name, int64_t width, DType dtype) {
    const int64_t token_bytes = width * size_of(dtype) * (pools ? shape.ranks.count : 1);
    const EntryId id =
        add_entry(layout, Purpose::kActivations,
                  {std::move(name), Home::kRam, shape.step_tokens * token_bytes,
                   shape.micro_batch_tokens() * token_bytes, shape.max_micro_batches()});
    layout.pooled[id] = pools;
    return id;
  };
  std::map<std::pair<std::string, int64_t>, EntryId> shared;
  const auto add_of_stage = [&](bool is_shared, const std::string& stage, const std::string& what,
                                int64_t width, DType dtype) {
    if (!is_shared) return add_activation(stage + " " + what, width, dtype);
    const auto [found, is_new] = shared.try_emplace({what, width});
    if (is_new) found->second = add_activation("shared " + what, width, dtype);
    return found->second;
  };
  const DType precision = shape.format.precision;
  for (int32_t index = 0; index < model.stage_count(); ++index) {
    const std::string& name = model.stage(index).name();
    Layout::StageEntries& stage = layout.stages.emplace_back();
    if (index > 0) {
      stage.input =
          add_of_stage(layout.follows_rebuilt(index), name, "input", model.hidden, precision);
    }
    if (index == std::ssize(model.blocks)) continue;
    const ExpertBlock* experts = as_experts(*model.blocks[index]);
    stage.is_rebuilt = shape.halves_inputs && index > 0 && !layout.follows_rebuilt(index) &&
                       experts == nullptr && index + 1 < std::ssize(model.blocks);
    stage.bypasses = model.blocks[index]->bypasses();
    pools = experts != nullptr && shape.ranks.splits_experts;
    for (const SavedTensor& saved : model.blocks[index]->saved()) {
      stage.saved.push_back(
          add_of_stage(stage.is_rebuilt, name, saved.name, saved.width, saved.dtype(precision)));
    }
    if (experts != nullptr) {
      const int64_t chosen = experts->shape().chosen;
      stage.routed = {add_of_stage(true, name, "experts' input", model.hidden, precision),
                      add_of_stage(false, name, "routes", 2 * chosen, DType::kF32),
                      add_of_stage(true, name, "experts' sum", model.hidden, DType::kF32),
                      add_of_stage(true, name, "gates' gradient", chosen, DType::kF32)};
    }
    stage.routed.has_shared_mlp = experts != nullptr && experts->shared();
    if (pools || stage.routed.has_shared_mlp) {
      stage.routed.d_output =
          add_of_stage(true, name, "experts' gradient", model.hidden, precision);
    }
    pools = false;
    if (experts != nullptr && experts->needs_outcome()) {
      stage.routed.outcome = add_activation(name + " outcome", model.hidden, precision);
    }
  }
  add_bypasses(layout, model, [&](const std::string& name, int64_t width) {
    return add_activation(name, width, precision);
  });
  layout.d_hidden = add_activation("hidden gradient", model.hidden, precision);
  if (!shape.whole_head) {
    layout.head_totals = add_activation("head totals", kSoftmaxTotals, DType::kF32);
    layout.head_gradient = add_activation("head gradient", model.hidden, DType::kF32);
  }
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
