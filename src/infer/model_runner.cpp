#include "infer/model_runner.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "ops/linear/panels.h"
#include "ops/linear/quantised.h"

namespace headrace {

// What lasts from one task of a step to the next, on the device's side.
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
StepRows logit_rows_of(const StepRows& all) {
  StepRows rows;
  auto next = all.logit_rows.begin();
  int64_t end = 0;
  for (const TokenRun& run : all.runs) {
    end += run.tokens;
    int64_t count = 0;
    for (; next != all.logit_rows.end() && *next < end; ++next, ++count) {
      rows.ids.push_back(all.ids[*next]);
    }
    const int64_t keys = run.position + run.tokens;
    if (count > 0) rows.runs.push_back({run.blocks, keys - count, count, keys});
  }
  return rows;
}

}  // namespace

ModelRunner::ModelRunner(const Model& model, const ServingPlan& plan, const Resources& resources,
                         ModelIdentity* identity)
    : model_(model),
      plan_(plan),
      runtime_(plan.entries, plan.slots, plan.workspace_bytes, resources),
      host_(plan, model, resources),
      views_(model.parameters.size()) {
  const int64_t logit_bytes = round_up(plan.sequences * model.vocabulary * 4, kDiskPageBytes);
  resources.ram.charge(logit_bytes, "logits");
  logits_ = resources.device.allocate_host(logit_bytes);
  load(resources.on_action, identity);
}

// Loading.

void ModelRunner::load(const std::function<bool(double)>& on_action, ModelIdentity* identity) {
  const auto hashes = [identity](ParameterId id) {
    return identity != nullptr && identity->needs(id);
  };
  std::vector<ParameterId> subjects;
  std::vector<std::vector<Use>> groups;
  for (ParameterId id = 0; id < std::ssize(plan_.parameters); ++id) {
    const ServingPlan::ParameterEntries& own = plan_.parameters[id];
    const StoredTensor& stored = model_.parameters[id].source;
    const FileRange source{.file = stored.file, .offset = stored.offset, .pieces = stored.pieces};
    const bool in_place = plan_.entries[own.weights].home == Home::kFile;
    runtime_.pager().attach(own.source, source);
    if (in_place) runtime_.pager().attach(own.weights, source);
    const int32_t slices = in_place && !hashes(id) ? 0 : plan_.entries[own.source].max_parts;
    for (int32_t slice = 0; slice < slices; ++slice) {
      subjects.push_back(id);
      groups.push_back(plan_.load_uses(id, slice));
    }
  }
  runtime_.finish_after([&] {
    runtime_.pager().schedule(groups);
    for (size_t i = 0; i < groups.size(); ++i) {
      const ParameterId id = subjects[i];
      const Use& source = groups[i][0];
      const int64_t offset = source.part * plan_.entries[source.entry].part_bytes;
      runtime_.start("load " + model_.parameters[id].label(), groups[i],
                     [&](const Buffers& buffers) {
                       if (hashes(id)) identity->add(id, offset, buffers[source.entry]);
                       if (groups[i].size() > 1) load_slice(id, source.part, buffers);
                     });
      if (on_action) on_action(static_cast<double>(i + 1) / static_cast<double>(groups.size()));
    }
  });
}

void ModelRunner::load_slice(ParameterId id, int32_t slice, const Buffers& buffers) const {
  const Parameter& parameter = model_.parameters[id];
  const ServingPlan::ParameterEntries& own = plan_.parameters[id];
  const int64_t offset = slice * plan_.entries[own.source].part_bytes;
  if (parameter.is_quantised()) {
    load_quantised(parameter, buffers[own.source],
                   buffers[own.weights].subspan(quantised_offset(parameter, offset)));
    if (own.in_panels && slice + 1 == plan_.entries[own.source].max_parts) {
      pack_groups(weight_in(id, buffers[own.weights], c10::kCPU));
    }
    return;
  }
  Shape shape = parameter.shape;
  shape[0] = -1;
  const Tensor source = view_bytes(buffers[own.source], shape, parameter.stored_type());
  const Tensor all = weight_in(id, buffers[own.weights], c10::kCPU).value;
  const int64_t first = offset / (parameter.stored_bytes() / parameter.shape[0]);
  if (!own.in_panels) {
    all.narrow(0, first, source.size(0)).copy_(source);
    return;
  }
  const Tensor matrix = (parameter.transposed ? source.t() : source).to(all.scalar_type());
  write_panels(matrix,
               all.narrow(0, first / kPanelColumns, ceil_div(matrix.size(0), kPanelColumns)));
}

Weight ModelRunner::weight_in(ParameterId id, std::span<std::byte> bytes,
                              c10::Device device) const {
  const ServingPlan::ParameterEntries& own = plan_.parameters[id];
  const WeightLayout layout = plan_.entries[own.weights].home == Home::kFile
                                  ? WeightLayout::kAsInFile
                                  : WeightLayout::kAsUsed;
  return view_weight(model_.parameters[id], bytes, plan_.precision, device,
                     own.in_panels ? WeightLayout::kPacked : layout);
}

// A step.

std::span<float> ModelRunner::run(const StepRows& rows, const BlockPool& pool,
                                  const std::function<void(int64_t)>& await) {
  Pass pass{rows};
  const int64_t logit_rows = std::ssize(rows.logit_rows);
  const ExpertRunner::Step step{
      pass.hidden,
      [&](const auto& visit, const Buffers& buffers) { return weights_of(visit, buffers, rows); },
      [&] { schedule_to_router(rows); }};
  runtime_.finish_after([&] {
    const std::vector<const ServingPlan::Visit*> visits = schedule(rows);
    runtime_.launch("pack", [&] { begin(pass); });
    int64_t layer = 0;
    for (const ServingPlan::Visit* visit : visits) {
      if (!visit->experts.empty()) {
        experts_.run(*visit, tokens_at(*visit, rows), step);
        continue;
      }
      if (visit->merges) {
        experts_.merge(*visit, step);
        continue;
      }
      if (is_for_host(*visit, rows)) {
        perform_on_host(*visit, pass);
        continue;
      }
      for (; layer <= visit->cache_layer; ++layer) await(layer);
      runtime_.start(model_.stage(visit->stage).name(), visit->uses,
                     [&, visit](const Buffers& buffers) {
                       if (visit->cache_layer >= 0) point_at_cache(*visit, pool, pass);
                       perform(*visit, buffers, pass, pass.hidden);
                     });
    }
    if (runtime_.device().shares_host_memory() || logit_rows == 0) return;
    runtime_.launch("logits", [&] { host_logits(logit_rows).copy_(pass.logits); });
  });
  experts_.end_step();
  return {reinterpret_cast<float*>(logits_.get()),
          static_cast<size_t>(logit_rows * model_.vocabulary)};
}

std::vector<const ServingPlan::Visit*> ModelRunner::schedule(const StepRows& rows) {
  const auto is_needed = [&](const ServingPlan::Visit& visit) {
    if (visit.stage > 0 || !visit.tile) {
      return visit.stage <= last_mixing_stage_ || !rows.logit_rows.empty();
    }
    const int64_t end = visit.tile->first_id + visit.tile->rows;
    // Learned positions are added with the last tile.
    return (end == model_.vocabulary && visit.parameters.size() > 1) ||
           std::ranges::any_of(rows.ids,
                               [&](int64_t id) { return id >= visit.tile->first_id && id < end; });
  };
  std::vector<const ServingPlan::Visit*> visits;
  for (const ServingPlan::Visit& visit : plan_.visits) {
    if (is_needed(visit)) visits.push_back(&visit);
  }
  unscheduled_.assign(visits.begin(), visits.end());
  // The next step's layers are known already, so the pager reads on while this one is sampled.
  for (const ServingPlan::Visit& visit : plan_.visits) {
    if (plan_.streams && !visit.tile) unscheduled_.push_back(&visit);
  }
  runtime_.pager().cancel();
  schedule_to_router(rows);
  return visits;
}

// What follows a router is known only once it has run.
void ModelRunner::schedule_to_router(const StepRows& rows) {
  std::vector<std::vector<Use>> groups;
  for (bool routes = false; !routes && !unscheduled_.empty(); unscheduled_.pop_front()) {
    const ServingPlan::Visit& visit = *unscheduled_.front();
    groups.push_back(is_for_host(visit, rows) ? on_the_host(visit.uses) : visit.uses);
    routes = !visit.experts.empty();
  }
  runtime_.pager().schedule(groups);
}

int64_t ModelRunner::tokens_at(const ServingPlan::Visit& visit, const StepRows& rows) const {
  return std::ssize(visit.stage <= last_mixing_stage_ ? rows.ids : rows.logit_rows);
}

bool ModelRunner::is_for_host(const ServingPlan::Visit& visit, const StepRows& rows) const {
  return tokens_at(visit, rows) <= std::min(plan_.host_rows, plan_.sequences) &&
         suits_the_host(plan_, model_, visit);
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
  pass.context.emplace(rows.ids, rows.runs, rows.routes, model_.ropes, device);
  if (!rows.logit_rows.empty() && std::ranges::any_of(model_.blocks, &Block::borrows_cache)) {
    const StepRows few = logit_rows_of(rows);
    pass.of_logit_rows.emplace(few.ids, few.runs, few.routes, model_.ropes, device);
  }
  pass.bypassed.resize(model_.bypass_widths.size());
  pass.hidden = at::empty({std::ssize(rows.ids), model_.hidden},
                          at::dtype(scalar_type(plan_.precision)).device(device));
  pass.logit_rows = to_tensor(rows.logit_rows, device);
  pass.logits = runtime_.device().shares_host_memory()
                    ? host_logits(std::ssize(rows.logit_rows))
                    : new_rows(pass.logit_rows, model_.vocabulary, DType::kF32);
}

Weights ModelRunner::weights_of(const ServingPlan::Visit& visit, const Buffers& buffers,
                                const StepRows& rows) {
  Weights weights;
  for (const ParameterId id :
       rows.adapted.empty() ? visit.parameters : model_.with_adapters(visit.parameters)) {
    const std::span<std::byte> bytes = buffers[plan_.parameters[id].weights];
    if (!views_[id].value.defined() || views_[id].value.data_ptr() != bytes.data()) {
      views_[id] = weight_in(id, bytes, buffers.device());
    }
    weights.set(id, views_[id]);
  }
  for (const auto& [index, own] : rows.adapted) {
    const Reach reach = visit.stage <= last_mixing_stage_ ? own.tokens : own.logit_rows;
    if (reach.end > reach.begin) model_.adapters[index].apply(visit.parameters, weights, reach);
  }
  return weights;
}

void ModelRunner::point_at_cache(const ServingPlan::Visit& visit, const BlockPool& pool,
                                 Pass& pass) const {
  if (!pass.context) return;
  const CacheLayout& layout = pool.layout;
  if (model_.blocks[visit.stage]->state_shape()) {
    pass.context->use_pages({reinterpret_cast<float*>(pool.at(0, 0)),
                             pool.slots * layout.layer_bytes / 4, layout.layer_bytes / 4,
                             layout.state_blocks, layout.page_values, visit.first_state_value});
    return;
  }
  const std::span blocks(pool.at(visit.cache_layer, 0), pool.slots * layout.layer_bytes);
  pass.context->use_blocks(
      view_bytes(blocks, {pool.slots, -1}, plan_.precision, runtime_.device().torch_device()));
}

void ModelRunner::perform(const ServingPlan::Visit& visit, const Buffers& buffers, Pass& pass,
                          Tensor& hidden) {
  const Weights weights = weights_of(visit, buffers, pass.rows);
  if (visit.stage == std::ssize(model_.blocks) || !pass.context) {
    model_.head->logits(weights, hidden, pass.logits);
    return;
  }
  const Block& block = *model_.blocks[visit.stage];
  Activations activations{hidden};
  for (const SavedTensor& saved : block.saved()) {
    activations.saved.push_back(new_rows(hidden, saved.width, saved.dtype(plan_.precision)));
  }
  for (const BypassUse use : block.bypasses()) {
    Tensor& rows = pass.bypassed[use.id];
    if (!rows.defined()) rows = new_rows(hidden, model_.bypass_widths[use.id]);
    activations.bypassed.push_back(rows);
  }
  block.forward(weights, *pass.context, activations, hidden);
  if (visit.stage != last_mixing_stage_) return;
  // From here on, a row matters to no other.
  hidden = hidden.index_select(0, pass.logit_rows);
  for (Tensor& rows : pass.bypassed) {
    if (rows.defined()) rows = rows.index_select(0, pass.logit_rows);
  }
  if (pass.of_logit_rows) std::swap(pass.context, pass.of_logit_rows);
}

void ModelRunner::perform_on_host(const ServingPlan::Visit& visit, Pass& pass) {
  Tensor hidden = host_.rows(tokens_at(visit, pass.rows));
  runtime_.finish_after([&] { runtime_.launch("rows down", [&] { hidden.copy_(pass.hidden); }); });
  runtime_.start(model_.stage(visit.stage).name(), on_the_host(visit.uses),
                 [&](const Buffers& buffers) { perform(visit, buffers, pass, hidden); });
  runtime_.launch("rows up", [&pass, hidden] { pass.hidden.copy_(hidden); });
  ++layers_on_host_;
}

}  // namespace headrace
