#include "infer/model_runner.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "base/sizes.h"

namespace headrace {

// What lasts from one action of a step to the next, on the device's side.
struct ModelRunner::Pass {
  const StepRows& rows;
  int32_t last_wide_stage;  // After it only the rows that need logits go on.
  std::optional<CachedContext> context;
  std::optional<CachedContext> of_logit_rows;  // If a stage after that one needs it.
  Tensor hidden;
  std::vector<Tensor> bypassed;
  Tensor logit_rows;
  Tensor logits;

  bool has_all_rows(const StageCall& call) const { return call.stage <= last_wide_stage; }
  int64_t tokens_at(const StageCall& call) const {
    return std::ssize(has_all_rows(call) ? rows.ids : rows.logit_rows);
  }

  void keep_logit_rows() {
    if (logit_rows.size(0) == hidden.size(0)) return;
    hidden = hidden.index_select(0, logit_rows);
    for (Tensor& own : bypassed) {
      if (own.defined()) own = own.index_select(0, logit_rows);
    }
    if (of_logit_rows) std::swap(context, of_logit_rows);
  }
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

ModelRunner::ModelRunner(const ServingPlan& plan, ModelRuntime& runtime, const Allocator& allocate,
                         std::optional<std::filesystem::path> heat_file)
    : model_(runtime.model()),
      plan_(plan),
      runtime_(runtime),
      logits_(allocate(Side::kHost,
                       round_up(plan.logit_rows() * model_.vocabulary * 4, kDiskPageBytes),
                       "logits")),
      states_(plan.state_width == 0
                  ? nullptr
                  : allocate(Side::kHost,
                             round_up(plan.step_tokens * plan.state_width * 4, kDiskPageBytes),
                             "states")),
      host_(plan, model_, allocate),
      experts_(model_, plan, runtime, weights_, host_, std::move(heat_file)) {
  for (const std::unique_ptr<const Block>& block : model_.blocks) edges_.push_back(block->edges());
}

std::optional<StageCall> ModelRunner::join_head() const {
  const Home nearest = runtime_.device().shares_host_memory() ? Home::kRam : Home::kDevice;
  StageCall whole{.stage = model_.stage_count() - 1, .is_first = true};
  for (const StageCall& call : plan_.calls) {
    if (call.stage != whole.stage) continue;
    whole.tiles.push_back(call.tiles.at(0));
    for (const ParameterId id : call.parameters) {
      const EntryId entry = plan_.parameters[id].weights;
      if (plan_.entries[entry].home != nearest) return std::nullopt;
      if (std::ranges::count(whole.parameters, id) > 0) continue;
      whole.parameters.push_back(id);
      whole.uses.push_back({entry});
    }
  }
  return whole;
}

std::vector<const StageCall*> ModelRunner::lay_path() const {
  std::vector<const StageCall*> path;
  for (const StageCall& call : plan_.calls) {
    if (call.kind != Call::Kind::kExperts && call.stage >= model_.first_text_stage() &&
        (!whole_head_ || call.stage != whole_head_->stage)) {
      path.push_back(&call);
    }
  }
  if (whole_head_) path.push_back(&*whole_head_);
  return path;
}

std::span<float> ModelRunner::run(const StepRows& rows, std::span<const BlockPool> pools,
                                  const std::function<void(const CachePlace&)>& await) {
  const bool stays_wide = rows.states == StepRows::States::kOfAll;
  Pass pass{rows, stays_wide ? model_.stage_count() - 1 : last_mixing_stage_};
  const int64_t logit_rows = std::ssize(rows.logit_rows);
  const auto forward = [&](const StageCall& call, const Buffers& buffers, Activations activations,
                           const Tensor& output) {
    Weights room;
    const Weights& weights = weights_.of(call, buffers, rows, pass.has_all_rows(call), room);
    model_.blocks[call.stage]->forward(
        {std::move(activations), call, weights, pass.context.value()}, output);
  };
  const ExpertRunner::Step step{pass.hidden, forward, [&] { schedule_to_router(pass); }};
  runtime_.finish_after([&] {
    const std::vector<const StageCall*> calls = schedule(pass);
    runtime_.launch("pack", [&] { begin(pass); });
    for (bool is_wide = true; const StageCall* call : calls) {
      if (std::exchange(is_wide, pass.has_all_rows(*call)) && !is_wide) {
        runtime_.launch("keep logit rows", [&] { pass.keep_logit_rows(); });
      }
      if (call->kind == Call::Kind::kRoute) {
        experts_.run(*call, pass.tokens_at(*call), step);
      } else if (call->kind == Call::Kind::kMerge) {
        experts_.merge(*call, step);
      } else if (is_for_host(*call, pass)) {
        perform_on_host(*call, pass);
      } else {
        const CachePlace place = plan_.cache.places[call->stage];
        if (place.group >= 0 && !place.is_borrowed) await(place);
        start(*call, pools, pass);
      }
    }
    if (runtime_.device().shares_host_memory() || logit_rows == 0) return;
    runtime_.launch("logits", [&] { host_logits(logit_rows).copy_(pass.logits); });
  });
  experts_.end_step();
  return {reinterpret_cast<float*>(logits_.get()),
          static_cast<size_t>(logit_rows * model_.vocabulary)};
}

std::span<const float> ModelRunner::states() const {
  return {reinterpret_cast<float*>(states_.get()),
          static_cast<size_t>(plan_.step_tokens * plan_.state_width)};
}

std::vector<const StageCall*> ModelRunner::schedule(const Pass& pass) {
  const StepRows& rows = pass.rows;
  const auto is_needed = [&](const StageCall& call) {
    const Stage& stage = model_.stage(call.stage);
    if (&stage == model_.head.get() && !call.is_first) return !rows.logit_rows.empty();
    if (stage.has_input()) return pass.tokens_at(call) > 0;
    const Tile& tile = call.tiles.at(0);
    const int64_t end = tile.first_id + tile.rows;
    // Learned positions are added with the last tile.
    return (end == model_.vocabulary && !stage.parameters().empty()) ||
           std::ranges::any_of(rows.ids,
                               [&](int64_t id) { return id >= tile.first_id && id < end; });
  };
  std::vector<const StageCall*> calls;
  calls.reserve(path_.size());
  for (const StageCall* call : path_) {
    if (is_needed(*call)) calls.push_back(call);
  }
  unscheduled_.assign(calls.begin(), calls.end());
  // The next step's layers are known already, so the pager reads on while this one is sampled and
  // the next is drafted.
  for (const StageCall* call : path_) {
    if (plan_.streams && call->tiles.empty()) unscheduled_.push_back(call);
  }
  runtime_.pager().cancel();
  schedule_to_router(pass);
  return calls;
}

// What follows a router is known only once it has run.
void ModelRunner::schedule_to_router(const Pass& pass) {
  std::vector<std::vector<Use>> groups;
  for (bool routes = false; !routes && !unscheduled_.empty(); unscheduled_.pop_front()) {
    const StageCall& call = *unscheduled_.front();
    routes = call.kind == Call::Kind::kRoute;
    if (weights_.is_resident(call)) continue;
    groups.push_back(is_for_host(call, pass) ? on_the_host(call.uses) : call.uses);
  }
  runtime_.pager().schedule(groups);
}

bool ModelRunner::is_for_host(const StageCall& call, const Pass& pass) const {
  return pass.tokens_at(call) <= std::min(plan_.host_rows, plan_.sequences) &&
         suits_the_host(plan_, model_, call);
}

Json ModelRunner::statistics() const {
  const ExpertRunner::Counters& experts = experts_.counters();
  return {{"expert_reads", experts.reads},
          {"expert_hits", experts.hits},
          {"experts_read_ahead", experts.read_ahead},
          {"experts_foreseen", experts.foreseen},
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
  if (!rows.logit_rows.empty() && rows.logit_rows.size() < rows.ids.size() &&
      std::ranges::any_of(model_.blocks, &Block::borrows_cache)) {
    pass.of_logit_rows.emplace(logit_rows_of(rows), model_.ropes, device);
  }
  pass.bypassed.resize(model_.bypasses.size());
  pass.hidden = at::empty({std::ssize(rows.ids), model_.hidden},
                          at::dtype(scalar_type(plan_.precision)).device(device));
  if (model_.mtp) {
    const std::span states(const_cast<float*>(rows.states_in.data()), rows.states_in.size());
    pass.bypassed[model_.mtp->state] =
        view_bytes(std::as_writable_bytes(states), {std::ssize(rows.ids), -1}, DType::kF32)
            .to(pass.hidden.options());
  }
  pass.logit_rows = to_tensor(rows.logit_rows, device);
  pass.logits = runtime_.device().shares_host_memory()
                    ? host_logits(std::ssize(rows.logit_rows))
                    : new_rows(pass.logit_rows, model_.vocabulary, DType::kF32);
}

void ModelRunner::start(const StageCall& call, std::span<const BlockPool> pools, Pass& pass) {
  runtime_.start(model_.stage(call.stage).name(), weights_.uses_of(call),
                 [this, &call, pools, &pass](const Buffers& buffers) {
                   const CachePlace& place = plan_.cache.places[call.stage];
                   if (place.group != -1) point_at_cache(place, pools, pass);
                   perform(call, buffers, pass, pass.hidden);
                 });
}

void ModelRunner::point_at_cache(const CachePlace& place, std::span<const BlockPool> pools,
                                 Pass& pass) const {
  const bool is_encoders = place.group == CachePlace::kEncoderGroup;
  const BlockPool& pool = is_encoders ? *pass.rows.encoder_pool : pools[place.group];
  std::byte* slots = pool.at(place.layer, 0);
  if (pool.group.kind == CacheGroup::Kind::kState) {
    pass.context.value().use_states({reinterpret_cast<float*>(slots), pool.group.layer_bytes / 4});
    return;
  }
  const at::ScalarType type = pool.group.is_int8 ? at::kByte : scalar_type(plan_.precision);
  const int64_t values =
      pool.slots * pool.group.layer_bytes / static_cast<int64_t>(c10::elementSize(type));
  pass.context.value().use_blocks(
      is_encoders ? pass.rows.runs.size() - 1 : place.group,
      view_memory(slots, values, type, runtime_.device().torch_device())
          .view({pool.slots * (is_encoders ? plan_.cache.encoder_blocks : 1), -1}));
}

void ModelRunner::perform(const StageCall& call, const Buffers& buffers, Pass& pass,
                          const Tensor& hidden) {
  const bool is_head = call.stage == std::ssize(model_.blocks);
  Weights room;
  const Weights& weights =
      weights_.of(call, buffers, pass.rows, !is_head && pass.has_all_rows(call), room);
  if (is_head) {
    perform_head(call, weights, pass);
    return;
  }
  const Block& block = *model_.blocks[call.stage];
  Activations activations{hidden};
  activations.edges.reserve(edges_[call.stage].size());
  for (const Edge& edge : edges_[call.stage]) {
    activations.edges.push_back(new_rows(hidden, edge.width, edge.dtype(plan_.precision)));
  }
  for (const BypassUse use : block.bypasses()) {
    const auto [kind, width] = model_.bypasses[use.id];
    Tensor& rows = pass.bypassed[use.id];
    if (!rows.defined() && kind == RowKind::kTokens) rows = new_rows(hidden, width);
    activations.bypassed.push_back(kind == RowKind::kTokens ? rows : pass.rows.features);
  }
  block.forward({std::move(activations), call, weights, pass.context.value()}, hidden);
}

void ModelRunner::perform_head(const StageCall& call, const Weights& weights, Pass& pass) const {
  if (call.is_first && pass.rows.states != StepRows::States::kNone) {
    const Tensor states = model_.head->state(weights, pass.hidden);
    view_memory(states_.get(), states.numel(), at::kFloat, c10::kCPU)
        .view(states.sizes())
        .copy_(states);
    pass.keep_logit_rows();
  }
  if (!pass.rows.logit_rows.empty()) model_.head->logits(weights, pass.hidden, pass.logits);
}

void ModelRunner::perform_on_host(const StageCall& call, Pass& pass) {
  Tensor hidden = host_.rows(pass.tokens_at(call));
  runtime_.finish_after([&] { runtime_.launch("rows down", [&] { hidden.copy_(pass.hidden); }); });
  runtime_.start(model_.stage(call.stage).name(), on_the_host(call.uses),
                 [&](const Buffers& buffers) { perform(call, buffers, pass, hidden); });
  runtime_.launch("rows up", [&pass, hidden] { pass.hidden.copy_(hidden); });
  ++layers_on_host_;
}

}  // namespace headrace
