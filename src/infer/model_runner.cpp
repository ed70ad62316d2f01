#include "infer/model_runner.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "base/sizes.h"

namespace headrace {

// What lasts from one action of a step to the next, on the device's side.
struct ModelRunner::Pass {
  const StepRows& rows;
  std::optional<CachedContext> context;
  std::optional<CachedContext> of_logit_rows;  // If a stage after the last mixing one needs it.
  Tensor hidden;
  std::vector<Tensor> bypassed;
  Tensor logit_rows;
  Tensor logits;
};

namespace {

// The rows that need logits are the last of their runs. They store nothing.
CachedTokens logit_rows_of(const StepRows& all) {
  CachedTokens rows{.runs = {all.runs.size(), std::vector<TokenRun>()}};
  auto next = all.logit_rows.begin();
  int64_t end = 0;
  for (size_t run = 0; run < all.runs[0].size(); ++run) {
    const TokenRun& own = all.runs[0][run];
    end += own.tokens;
    int64_t count = 0;
    for (; next != all.logit_rows.end() && *next < end; ++next, ++count) {
      rows.ids.push_back(all.ids[*next]);
      rows.positions.push_back(all.positions[*next]);
    }
    const int64_t keys = own.position + own.tokens;
    for (size_t group = 0; count > 0 && group < all.runs.size(); ++group) {
      rows.runs[group].push_back(
          {all.runs[group][run].blocks, keys - count, count, keys, -1, own.seen_keys});
    }
  }
  return rows;
}

}  // namespace

ModelRunner::ModelRunner(const ServingPlan& plan, ModelRuntime& runtime, const Allocator& allocate)
    : model_(runtime.model()),
      plan_(plan),
      runtime_(runtime),
      logits_(allocate(Side::kHost,
                       round_up(plan.sequences * model_.vocabulary * 4, kDiskPageBytes), "logits")),
      host_(plan, model_, allocate),
      views_(model_.parameters.size()) {
  for (const StageCall& call : plan.calls) {
    if (call.kind != Call::Kind::kExperts && call.stage >= model_.first_text_stage()) {
      path_.push_back(&call);
    }
  }
}

std::span<float> ModelRunner::run(const StepRows& rows, std::span<const BlockPool> pools,
                                  const std::function<void(const CachePlace&)>& await) {
  Pass pass{rows};
  const int64_t logit_rows = std::ssize(rows.logit_rows);
  const auto forward = [&](const StageCall& call, const Buffers& buffers, Activations activations,
                           const Tensor& output) {
    const Weights weights = weights_of(call, buffers, rows);
    model_.blocks[call.stage]->forward(
        {std::move(activations), call, weights, pass.context.value()}, output);
  };
  const ExpertRunner::Step step{pass.hidden, forward, [&] { schedule_to_router(rows); }};
  runtime_.finish_after([&] {
    const std::vector<const StageCall*> calls = schedule(rows);
    runtime_.launch("pack", [&] { begin(pass); });
    for (const StageCall* call : calls) {
      if (call->kind == Call::Kind::kRoute) {
        experts_.run(*call, tokens_at(*call, rows), step);
      } else if (call->kind == Call::Kind::kMerge) {
        experts_.merge(*call, step);
      } else if (is_for_host(*call, rows)) {
        perform_on_host(*call, pass);
      } else {
        const CachePlace place = plan_.cache.places[call->stage];
        if (place.group >= 0 && !place.is_borrowed) await(place);
        runtime_.start(model_.stage(call->stage).name(), call->uses,
                       [&, call, place](const Buffers& buffers) {
                         if (place.group != -1) point_at_cache(place, pools, pass);
                         perform(*call, buffers, pass, pass.hidden);
                       });
      }
    }
    if (runtime_.device().shares_host_memory() || logit_rows == 0) return;
    runtime_.launch("logits", [&] { host_logits(logit_rows).copy_(pass.logits); });
  });
  experts_.end_step();
  return {reinterpret_cast<float*>(logits_.get()),
          static_cast<size_t>(logit_rows * model_.vocabulary)};
}

std::vector<const StageCall*> ModelRunner::schedule(const StepRows& rows) {
  const auto is_needed = [&](const StageCall& call) {
    const Stage& stage = model_.stage(call.stage);
    if (stage.has_input()) return call.stage <= last_mixing_stage_ || !rows.logit_rows.empty();
    const Tile& tile = call.tiles.at(0);
    const int64_t end = tile.first_id + tile.rows;
    // Learned positions are added with the last tile.
    return (end == model_.vocabulary && !stage.parameters().empty()) ||
           std::ranges::any_of(rows.ids,
                               [&](int64_t id) { return id >= tile.first_id && id < end; });
  };
  std::vector<const StageCall*> calls;
  for (const StageCall* call : path_) {
    if (is_needed(*call)) calls.push_back(call);
  }
  unscheduled_.assign(calls.begin(), calls.end());
  // The next step's layers are known already, so the pager reads on while this one is sampled.
  for (const StageCall* call : path_) {
    if (plan_.streams && call->tiles.empty()) unscheduled_.push_back(call);
  }
  runtime_.pager().cancel();
  schedule_to_router(rows);
  return calls;
}

// What follows a router is known only once it has run.
void ModelRunner::schedule_to_router(const StepRows& rows) {
  std::vector<std::vector<Use>> groups;
  for (bool routes = false; !routes && !unscheduled_.empty(); unscheduled_.pop_front()) {
    const StageCall& call = *unscheduled_.front();
    groups.push_back(is_for_host(call, rows) ? on_the_host(call.uses) : call.uses);
    routes = call.kind == Call::Kind::kRoute;
  }
  runtime_.pager().schedule(groups);
}

int64_t ModelRunner::tokens_at(const StageCall& call, const StepRows& rows) const {
  return std::ssize(call.stage <= last_mixing_stage_ ? rows.ids : rows.logit_rows);
}

bool ModelRunner::is_for_host(const StageCall& call, const StepRows& rows) const {
  return tokens_at(call, rows) <= std::min(plan_.host_rows, plan_.sequences) &&
         suits_the_host(plan_, model_, call);
}

Json ModelRunner::statistics() const {
  const ExpertRunner::Counters& experts = experts_.counters();
  return {{"expert_reads", experts.reads},
          {"expert_hits", experts.hits},
          {"expert_uploads", experts.uploads},
          {"experts_on_host", experts.on_host},
          {"layers_on_host", layers_on_host_}};
}

Tensor ModelRunner::host_logits(int64_t rows) const {
  return view_memory(logits_.get(), rows * model_.vocabulary, at::kFloat, c10::kCPU)
      .view({rows, model_.vocabulary});
}

void ModelRunner::begin(Pass& pass) const {
  const StepRows& rows = pass.rows;
  const c10::Device device = runtime_.device().torch_device();
  pass.context.emplace(rows, model_.ropes, device);
  if (!rows.logit_rows.empty() && std::ranges::any_of(model_.blocks, &Block::borrows_cache)) {
    pass.of_logit_rows.emplace(logit_rows_of(rows), model_.ropes, device);
  }
  pass.bypassed.resize(model_.bypasses.size());
  pass.hidden = at::empty({std::ssize(rows.ids), model_.hidden},
                          at::dtype(scalar_type(plan_.precision)).device(device));
  pass.logit_rows = to_tensor(rows.logit_rows, device);
  pass.logits = runtime_.device().shares_host_memory()
                    ? host_logits(std::ssize(rows.logit_rows))
                    : new_rows(pass.logit_rows, model_.vocabulary, DType::kF32);
}

Weights ModelRunner::weights_of(const StageCall& call, const Buffers& buffers,
                                const StepRows& rows) {
  Weights weights;
  const auto own_count = std::ssize(model_.own());
  for (const ParameterId id : call.parameters) {
    if (id >= own_count && rows.adapted.empty()) continue;
    const std::span<std::byte> bytes = buffers[plan_.parameters[id].weights];
    if (!views_[id].value.defined() || views_[id].value.data_ptr() != bytes.data()) {
      views_[id] = runtime_.view(id, bytes, buffers.device());
    }
    weights.set(id, views_[id]);
  }
  for (const auto& [index, own] : rows.adapted) {
    const Reach reach = call.stage <= last_mixing_stage_ ? own.tokens : own.logit_rows;
    if (reach.end > reach.begin) model_.adapters[index].apply(call.parameters, weights, reach);
  }
  return weights;
}

void ModelRunner::point_at_cache(const CachePlace& place, std::span<const BlockPool> pools,
                                 Pass& pass) const {
  const bool is_encoders = place.group == CachePlace::kEncoderGroup;
  const BlockPool& pool = is_encoders ? *pass.rows.encoder_pool : pools[place.group];
  const std::span slots(pool.at(place.layer, 0), pool.slots * pool.group.layer_bytes);
  if (pool.group.kind == CacheGroup::Kind::kState) {
    pass.context.value().use_states(
        {reinterpret_cast<float*>(slots.data()), pool.group.layer_bytes / 4});
    return;
  }
  pass.context.value().use_blocks(
      is_encoders ? pass.rows.runs.size() - 1 : place.group,
      view_bytes(slots, {pool.slots * (is_encoders ? plan_.cache.encoder_blocks : 1), -1},
                 plan_.precision, runtime_.device().torch_device()));
}

void ModelRunner::perform(const StageCall& call, const Buffers& buffers, Pass& pass,
                          Tensor& hidden) {
  const Weights weights = weights_of(call, buffers, pass.rows);
  if (call.stage == std::ssize(model_.blocks)) {
    model_.head->logits(weights, hidden, pass.logits);
    return;
  }
  const Block& block = *model_.blocks[call.stage];
  Activations activations{hidden};
  for (const Edge& edge : block.edges()) {
    activations.edges.push_back(new_rows(hidden, edge.width, edge.dtype(plan_.precision)));
  }
  for (const BypassUse use : block.bypasses()) {
    const auto [kind, width] = model_.bypasses[use.id];
    Tensor& rows = pass.bypassed[use.id];
    if (!rows.defined() && kind == RowKind::kTokens) rows = new_rows(hidden, width);
    activations.bypassed.push_back(kind == RowKind::kTokens ? rows : pass.rows.features);
  }
  block.forward({std::move(activations), call, weights, pass.context.value()}, hidden);
  if (call.stage != last_mixing_stage_) return;
  // From here on, a row matters to no other.
  hidden = hidden.index_select(0, pass.logit_rows);
  for (Tensor& rows : pass.bypassed) {
    if (rows.defined()) rows = rows.index_select(0, pass.logit_rows);
  }
  if (pass.of_logit_rows) std::swap(pass.context, pass.of_logit_rows);
}

void ModelRunner::perform_on_host(const StageCall& call, Pass& pass) {
  Tensor hidden = host_.rows(tokens_at(call, pass.rows));
  runtime_.finish_after([&] { runtime_.launch("rows down", [&] { hidden.copy_(pass.hidden); }); });
  runtime_.start(model_.stage(call.stage).name(), on_the_host(call.uses),
                 [&](const Buffers& buffers) { perform(call, buffers, pass, hidden); });
  runtime_.launch("rows up", [&pass, hidden] { pass.hidden.copy_(hidden); });
  ++layers_on_host_;
}

}  // namespace headrace
