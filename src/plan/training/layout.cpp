#include "plan/training/layout.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "base/sizes.h"
#include "plan/training/sample.h"

namespace headrace {
namespace {

// It ends with the projector if that is frozen too, as its output is the smaller.
int32_t end_of_frozen_start(const Model& model, const Encoder& encoder) {
  int32_t stage = encoder.first_stage;
  const auto is_frozen = [&](ParameterId id) { return model.parameters[id].is_frozen; };
  while (stage < encoder.end_stage &&
         std::ranges::all_of(model.with_adapters(model.stage(stage).parameters()), is_frozen)) {
    ++stage;
  }
  if (stage == encoder.end_stage) return stage;
  return stage >= encoder.projector_stage ? encoder.projector_stage : encoder.first_stage;
}

void add_frozen_starts(Layout& layout, const Model& model) {
  for (const Encoder& encoder : model.encoders) {
    const int32_t end = end_of_frozen_start(model, encoder);
    for (int32_t stage = encoder.first_stage; stage < end; ++stage) {
      layout.add_calls(model, stage, {});
    }
    if (end > encoder.first_stage) layout.stages[end - 1].is_fed = true;
  }
  layout.frozen_calls = std::exchange(layout.calls, {});
}

void add_calls(Layout& layout, const Model& model, int32_t sampled_experts) {
  const Ranks& ranks = layout.shape.ranks;
  for (int32_t stage = 0; stage < model.stage_count(); ++stage) {
    if (layout.stages[stage].is_fed) {
      layout.calls.push_back({{.forward = {{EdgeUse::kOutput, Access::kWrite}}}, stage, true});
    }
    if (std::ranges::count(layout.frozen_calls, stage, &StageCall::stage) > 0) continue;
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
      if (!seen[id] && layout.is_trained(id)) call.firsts.push_back(id);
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
  parameter.file_shape.reset();
  return parameter;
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
      if (!layout.is_trained(id) || last_stage == call.stage) continue;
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
  const auto absent =
      shape.ranks.count > 1 ? layout.add_absent("another rank's") : ParameterEntries();
  layout.copies.resize(layout.entries.size(), 1);
  for (ParameterId id = 0; id < std::ssize(alike); ++id) {
    const Shard shard = (*layout.shards)[id].of(shape.ranks.own);
    ParameterEntries own = copies[id] == 0 ? layout.parameters[alike[id]] : absent;
    if (shard.values == 0) copies[id] = 0;
    if (copies[id] > 0) {
      own = add_parameter_entries(layout, shard_of(model.parameters[id], shard),
                                  !layout.is_trained(id), saves);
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

EntryId add_activation(Layout& layout, const std::string& name, RowForm form, DType dtype,
                       bool is_pooled = false) {
  const StepShape& shape = layout.shape;
  const int64_t row_bytes = form.width * size_of(dtype);
  const int64_t bytes = row_bytes * (is_pooled ? shape.ranks.count : 1);
  const auto note = [&](auto& list, auto value) {
    list.resize(layout.entries.size());
    list.push_back(value);
  };
  note(layout.pooled, is_pooled);
  note(layout.row_kinds, form.rows);
  note(layout.row_bytes, row_bytes);
  return layout.add_entry(Purpose::kActivations,
                          {name, Home::kRam, shape.step_rows(form.rows) * bytes,
                           shape.micro_batch_rows(form.rows) * bytes, shape.max_micro_batches()});
}

bool may_be_rebuilt(const Model& model, const StageCall& call) {
  const int32_t next = call.stage + 1;
  return call.kind == Call::Kind::kWhole && next < std::ssize(model.blocks) &&
         model.stage(next).has_input() && !model.stage(call.stage).edges().empty();
}

void add_stages(Layout& layout, const Model& model) {
  std::map<std::tuple<std::string, int64_t, RowKind>, EntryId> shared;
  const auto add = [&](int32_t stage, const Edge& edge, bool is_shared) {
    const RowKind rows = model.input_of(stage).rows;
    const auto make = [&](const std::string& owner) {
      return add_activation(
          layout, owner + " " + edge.name, {rows, edge.width}, edge.dtype(layout.precision),
          layout.shape.ranks.splits_experts && edge.pooling != Edge::Pooling::kNone);
    };
    if (!is_shared) return make(model.stage(stage).name());
    const auto [found, is_new] = shared.try_emplace({edge.name, edge.width, rows});
    if (is_new) found->second = make("shared");
    return found->second;
  };
  for (const StageCall& call : layout.calls) {
    const Stage& stage = model.stage(call.stage);
    Layout::StageEntries& own = layout.stages[call.stage];
    if (own.is_fed) continue;
    if (call.is_first) {
      const bool follows_rebuilt = layout.follows_rebuilt(call.stage);
      if (stage.has_input()) {
        own.input = add(call.stage, {"input", model.input_of(call.stage).width}, follows_rebuilt);
        layout.stages[call.stage - 1].output = own.input;
      }
      own.edges = stage.edges();
      own.ids.resize(own.edges.size());
      own.is_rebuilt = layout.shape.halves_inputs && own.input && !follows_rebuilt &&
                       may_be_rebuilt(model, call);
      own.bypasses = stage.bypasses();
    }
    for (const std::vector<EdgeUse>* uses : {&call.forward, &call.backward}) {
      for (const EdgeUse& use : *uses) {
        if (use.edge < 0 || own.ids[use.edge]) continue;
        const Edge& edge = own.edges[use.edge];
        const EntryId id =
            add(call.stage, edge, own.is_rebuilt || edge.life == Edge::Life::kPassing);
        own.ids[use.edge] = id;
        if (edge.life == Edge::Life::kSaved) own.saved.push_back(id);
      }
    }
  }
}

// In a chain of stages, those before the first trained parameter have none. But every block of the
// language model does, as any of them may read a bypass.
std::vector<bool> find_backward_passes(const Layout& layout, const Model& model) {
  std::vector<bool> goes_backward(layout.stages.size());
  for (const StageCall& call : layout.calls) {
    const bool follows = layout.stages[call.stage].input &&
                         (call.stage >= model.first_text_stage() || goes_backward[call.stage - 1]);
    if (follows || !call.firsts.empty()) goes_backward[call.stage] = true;
  }
  return goes_backward;
}

void add_bypasses(Layout& layout, const Model& model, const std::vector<bool>& goes_backward) {
  layout.bypasses.resize(model.bypasses.size());
  const auto add = [&](int32_t stage, BypassId id) {
    Layout::BypassEntries& own = layout.bypasses[id];
    const std::string name = fmt::format("{} bypass {}", model.stage(stage).name(), id);
    own.value = add_activation(layout, name, model.bypasses[id], layout.precision);
    if (goes_backward[stage]) {
      own.gradient =
          add_activation(layout, name + " gradient", model.bypasses[id], layout.precision);
    }
  };
  for (const Encoder& encoder : model.encoders) {
    add(encoder.end_stage - 1, encoder.features);
    layout.stages[encoder.end_stage - 1].output = layout.bypasses[encoder.features].value;
  }
  for (int32_t stage = 0; stage < std::ssize(layout.stages); ++stage) {
    for (const auto [id, writes] : layout.stages[stage].bypasses) {
      Layout::BypassEntries& own = layout.bypasses[id];
      if (writes) {
        add(stage, id);
        continue;
      }
      if (own.first_reader == 0) own.first_reader = stage;
      own.last_reader = stage;
    }
  }
}

// A gradient goes back through a chain in place, for as long as its rows keep their form.
void add_gradients(Layout& layout, const Model& model, const std::vector<bool>& goes_backward) {
  std::optional<EntryId> gradient = layout.d_hidden =
      add_activation(layout, "hidden gradient", {RowKind::kTokens, model.hidden}, layout.precision);
  for (int32_t stage = model.stage_count() - 1; stage >= 0; --stage) {
    const Encoder* encoder = model.encoder_of(stage);
    if (encoder != nullptr && stage + 1 == encoder->end_stage) {
      gradient = layout.bypasses[encoder->features].gradient;
    }
    if (!goes_backward[stage]) continue;
    Layout::StageEntries& own = layout.stages[stage];
    own.d_output = gradient;
    if (!own.input || !goes_backward[stage - 1]) continue;
    if (const RowForm input = model.input_of(stage); input != model.output_of(stage)) {
      gradient =
          add_activation(layout, model.stage(stage).name() + " gradient", input, layout.precision);
    }
    own.d_input = gradient;
  }
}

}  // namespace

ByRowKind<RowShare> row_shares(const Job& job) {
  ByRowKind<RowShare> shares = StepShape().rows;
  for (const RowKind kind : kAllRowKinds) {
    const RowCounts& own = job.data.rows[kind];
    const RowCounts& held_out = job.held_out.rows[kind];
    if (own.total + held_out.total == 0) continue;
    shares[kind] = {std::max(own.densest, held_out.densest),
                    static_cast<double>(own.total) / static_cast<double>(job.data.tokens),
                    std::max(own.longest, held_out.longest)};
  }
  return shares;
}

// Of ranks that split the text of a micro-batch, any one may get all its media.
int64_t StepShape::micro_batch_rows(RowKind kind) const {
  const double own = std::ceil(rows[kind].most * static_cast<double>(micro_batch_tokens()));
  if (kind == RowKind::kTokens) {
    return std::min<int64_t>(std::llround(own) + 1, micro_batch_tokens());
  }
  return std::max<int64_t>(std::llround(own) * ranks.sequence, 1);
}

int64_t StepShape::step_rows(RowKind kind) const {
  const int64_t own = std::llround(std::ceil(rows[kind].most * static_cast<double>(step_tokens)));
  const int64_t parts = max_micro_batches();
  const int64_t all =
      kind == RowKind::kTokens ? std::min(own + parts, step_tokens) : own * ranks.sequence + parts;
  return std::min(all, parts * micro_batch_rows(kind));
}

int64_t StepShape::group_rows(const Encoder& encoder) const {
  const RowKind kind = encoder.row_kind();
  return std::min(std::max(chunk_tokens, rows[kind].longest), micro_batch_rows(kind));
}

std::optional<int32_t> Layout::fed_stage(const Encoder& encoder) const {
  for (int32_t stage = encoder.first_stage; stage < encoder.end_stage; ++stage) {
    if (stages[stage].is_fed) return stage;
  }
  return std::nullopt;
}

// Any two neighbouring micro-batches together hold more than the even share.
int32_t StepShape::max_micro_batches() const {
  return static_cast<int32_t>(2 * ceil_div(step_tokens, micro_batch_tokens()) - 1);
}

// Large enough that a step has few actions, and a small part of the largest stage.
int64_t slice_values_of(const Model& model) {
  int64_t largest = 0;
  for (const ParameterId id : model.trained_ids()) {
    largest = std::max(largest, model.parameters[id].size());
  }
  const auto share = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(largest / 16)));
  return std::clamp(share, int64_t{1} << 20, int64_t{1} << 24);
}

Layout make_layout(const Model& model, const StepShape& shape, bool saves,
                   int32_t sampled_experts) {
  Layout layout{{shape.format.precision, shape.format.moments}, shape, slice_values_of(model)};
  layout.trained_ids = model.trained_ids();
  layout.stages.resize(model.stage_count());
  layout.shards = std::make_shared<const std::vector<ParameterShards>>(
      deal_shards(model, shape.ranks, layout.slice_values));
  layout.shape.adapter_rank = model.adapter_rank();
  layout.shape.has_quantised = model.has_quantised();
  add_parameters(layout, model, saves, sampled_experts);
  add_frozen_starts(layout, model);
  add_calls(layout, model, sampled_experts);
  add_sums(layout, model);
  add_stages(layout, model);
  const std::vector<bool> goes_backward = find_backward_passes(layout, model);
  add_bypasses(layout, model, goes_backward);
  add_gradients(layout, model, goes_backward);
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
