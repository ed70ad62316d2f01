#include "train/pass_runner.h"

#include <ATen/ops/empty.h>

#include <cmath>
#include <numeric>
#include <ranges>

#include "base/error.h"
#include "ops/optim/optimizer.h"
#include "train/parallel/expert_exchange.h"

namespace headrace {

PassRunner::PassRunner(const Model& model, const Layout& layout, const Team& team,
                       const Batch& batch, c10::Device device, PassOptions options)
    : model_(model),
      layout_(layout),
      group_(team.all),
      precision_(layout.shape.format.precision),
      shards_(model, layout, group_),
      micro_batches_(pack_micro_batches(batch, layout.shape, model.ropes, device, team.sequence)),
      options_(std::move(options)) {
  for (const Example& example : batch) {
    loss_.labels += std::ranges::count_if(example.labels | std::views::drop(1),
                                          [](int32_t label) { return label != kIgnoredLabel; });
  }
  const int64_t compared = options_.beta ? std::ssize(batch) : 0;
  HEADRACE_CHECK(compared % 2 == 0 && (compared == 0 || !layout.shape.whole_head),
                 "DPO needs pairs, and a plan whose head is swept twice");
  sums_ = micro_batches_.at(0).owners.new_zeros({1 + std::ssize(model.parameters) + compared},
                                                at::kDouble);
  if (compared == 0) return;
  const Tensor references = at::empty({compared}, at::kDouble);
  std::ranges::transform(batch, references.data_ptr<double>(), &Example::reference);
  references_ = references.to(device);
}

Tensor PassRunner::example_sums(const Tensor& sums) const {
  return sums.slice(0, 1 + std::ssize(model_.parameters));
}

void PassRunner::fetch_results() {
  // The scales were made of the examples' sums over all ranks.
  group_.all_reduce(scales_.defined() ? sums_.slice(0, 0, 1 + std::ssize(model_.parameters))
                                      : sums_);
  const Tensor host = sums_.cpu();
  const std::span sums(host.data_ptr<double>(), host.numel());
  loss_.sum = sums[0];
  const auto squares = sums.subspan(1, model_.parameters.size());
  gradient_norm_ = std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
  if (!options_.beta) return;
  log_probabilities_.assign(squares.end(), sums.end());
  loss_ = preference_loss(example_sums(host).sub(references_.cpu()), *options_.beta, loss_.labels);
}

void PassRunner::perform(const Task& task, const Buffers& buffers) {
  if (!task.is_of_visit()) {
    group_.is_alone() ? finish_gradient(task.subject, buffers) : finish_shard(task, buffers);
    return;
  }
  const Layout::Visit& visit = layout_.visits[task.subject];
  if (task.is_visit() && task.part == 0 && visit.gathered_bytes > 0) shards_.enter();
  if (task.kind == Task::Kind::kGather) {
    shards_.start_gather(visit, buffers);
  } else if (task.kind == Task::Kind::kReduce) {
    start_reduce(visit, buffers);
  } else if (layout_.is_head(visit.stage)) {
    run_head(task, buffers);
  } else {
    visit.call ? run_experts(task, buffers) : run_block(task, buffers);
  }
}

// A row-wise block takes a long micro-batch in chunks, so its temporaries do not grow with it.
template <class Use>
void PassRunner::for_each_chunk(const Task& task, const Buffers& buffers, int64_t tokens,
                                const Use& use) {
  const Layout::Visit& visit = layout_.visits[task.subject];
  const bool is_row_wise = model_.blocks[visit.stage]->is_row_wise();
  const int64_t chunks = is_row_wise ? ceil_div(tokens, layout_.shape.chunk_tokens) : 1;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const int64_t first = tokens * chunk / chunks;
    use(weights_of(visit, buffers, task.kind == Task::Kind::kBackward,
                   micro_batches_[task.part].first_token + first),
        [&](const Tensor& all) {
          return all.defined() ? all.slice(0, first, tokens * (chunk + 1) / chunks) : all;
        });
  }
}

void PassRunner::run_block(const Task& task, const Buffers& buffers) {
  const int32_t stage = layout_.visits[task.subject].stage;
  const Layout::StageEntries& own = layout_.stages[stage];
  const Block& block = *model_.blocks[stage];
  const Context& context = *micro_batches_[task.part].context;
  const bool forward = task.kind != Task::Kind::kBackward;
  const std::vector<SavedTensor> saved = block.saved();
  for_each_chunk(
      task, buffers, context.ids().size(), [&](const Weights& weights, const auto& part) {
        Activations activations{.input = part(rows_of(own.input, buffers, precision_))};
        const Tensor result = part(rows_of(
            forward ? layout_.stages[stage + 1].input : layout_.d_hidden, buffers, precision_));
        // An inner activation that the task has no entry for is a temporary.
        for (size_t i = 0; i < saved.size(); ++i) {
          const DType dtype = saved[i].dtype(precision_);
          const Tensor stored = rows_of(own.saved[i], buffers, dtype);
          activations.saved.push_back(
              stored.defined() ? part(stored) : new_rows(activations.input, saved[i].width, dtype));
        }
        for (const auto [id, writes] : own.bypasses) {
          const Layout::BypassEntries& entries = layout_.bypasses[id];
          activations.bypassed.push_back(part(rows_of(entries.value, buffers, precision_)));
          const Tensor gradient = part(rows_of(entries.gradient, buffers, precision_));
          if (gradient.defined() && stage == entries.last_reader) gradient.zero_();
          activations.d_bypassed.push_back(gradient);
        }
        if (forward) {
          block.forward(weights, context, activations, result);
          return;
        }
        if (layout_.is_recomputed(stage)) block.forward(weights, context, activations, {});
        block.backward(weights, context, activations, result);
      });
}

void PassRunner::run_experts(const Task& task, const Buffers& buffers) {
  const Layout::Visit& visit = layout_.visits[task.subject];
  const Layout::StageEntries& own = layout_.stages[visit.stage];
  const ExpertCall call = visit.call.value_or(ExpertCall());
  const MicroBatch& micro_batch = micro_batches_[task.part];
  const bool forward = task.kind != Task::Kind::kBackward;
  const Routed all{rows_of(own.routed.normed, buffers, precision_),
                   rows_of(own.routed.routes, buffers, DType::kF32),
                   rows_of(own.routed.sum, buffers, DType::kF32),
                   rows_of(own.routed.d_gates, buffers, DType::kF32),
                   rows_of(own.routed.d_output, buffers, precision_),
                   rows_of(own.routed.outcome, buffers, precision_)};
  const Tensor result = rows_of(forward ? layout_.stages[visit.stage + 1].input : layout_.d_hidden,
                                buffers, precision_);
  const ExpertExchange exchange(group_, micro_batch.pool_starts);
  const bool trades = layout_.shape.ranks.splits_experts && call.kind != ExpertCall::Kind::kExperts;
  if (trades) exchange.before(call.kind, forward, all);
  const int64_t tokens = trades ? micro_batch.tokens() : micro_batch.pooled_tokens();
  for_each_chunk(task, buffers, tokens, [&](const Weights& weights, const auto& part) {
    const auto pick = [&](const Tensor& rows) { return part(trades ? exchange.own(rows) : rows); };
    const auto perform = forward ? &ExpertBlock::forward_call : &ExpertBlock::backward_call;
    (as_experts(*model_.blocks[visit.stage])->*perform)(
        call, weights,
        {part(rows_of(own.input, buffers, precision_)),
         {part(rows_of(own.saved[0], buffers, precision_))}},
        {pick(all.normed), pick(all.routes), pick(all.sum), pick(all.d_gates), pick(all.d_output),
         part(all.outcome)},
        part(result));
  });
  if (trades) exchange.after(call.kind, forward, all);
}

void PassRunner::run_head(const Task& task, const Buffers& buffers) {
  const Layout::Visit& visit = layout_.visits[task.subject];
  HeadPass pass = head_pass(layout_, task, options_.backward);
  const MicroBatch& part = micro_batches_[task.part];
  const Weights weights = weights_of(visit, buffers, pass.backward, 0);
  const Tensor input = rows_of(layout_.stages[visit.stage].input, buffers, precision_);
  if (options_.logits.defined()) {
    model_.head->logits(weights, input, options_.logits);
    return;
  }
  Targets targets = part.targets;
  if (!options_.beta) {
    // Dividing by the labels of the whole step makes the gradient the same for any split.
    pass.scale = 1 / static_cast<float>(loss_.labels);
  } else if (pass.backward) {
    if (!scales_.defined()) {
      group_.all_reduce(example_sums(sums_));
      scales_ = preference_scales(example_sums(sums_).sub(references_), *options_.beta);
    }
    targets.scales = scales_.index_select(0, part.owners);
  }
  pass.d_hidden = rows_of(layout_.d_hidden, buffers, precision_);
  pass.totals = rows_of(layout_.head_totals, buffers, DType::kF32);
  pass.d_normed = rows_of(layout_.head_gradient, buffers, DType::kF32);
  sums_[0].add_(model_.head->run(weights, input, targets, pass));
  if (options_.beta && pass.score && part.owners.numel() > 0 &&
      weights.has(model_.head->table().back().id)) {
    example_sums(sums_).index_add_(0, part.owners,
                                   losses_of(pass.totals.narrow(0, 0, part.owners.numel())), -1);
  }
}

void PassRunner::start_reduce(const Layout::Visit& visit, const Buffers& buffers) {
  for (const ParameterId id : visit.reduced) {
    shards_.start_reduce(id, sink_of(id, buffers).for_adding().flatten());
    sinks_.erase(id);
  }
}

void PassRunner::finish_shard(const Task& task, const Buffers& buffers) {
  const ParameterId id = task.subject;
  const Layout::ParameterEntries& own = layout_.parameters[id];
  const Tensor sum = shards_.finish_reduce(id);
  if (own.values == 0) return;
  const Tensor held = own.sink ? buffers.view(own.sink, {-1}, DType::kF32) : Tensor();
  if (own.sink && !holding_.insert(id).second) sum.add_(held);
  if (task.kind == Task::Kind::kHoldGradient) {
    held.copy_(sum);
  } else {
    sums_[1 + id].copy_(round_gradient(sum, buffers.view(own.gradient, {-1}, precision_)));
  }
}

void PassRunner::finish_gradient(ParameterId id, const Buffers& buffers) {
  const Tensor gradient = buffers.view(layout_.parameters[id].gradient, {-1}, precision_);
  sums_[1 + id].copy_(round_gradient(sink_of(id, buffers).for_adding().flatten(), gradient));
  sinks_.erase(id);
}

Weights PassRunner::weights_of(const Layout::Visit& visit, const Buffers& buffers, bool with_sinks,
                               int64_t first_token) {
  Weights weights;
  for (const ParameterId id : visit.parameters) {
    const Layout::ParameterEntries& own = layout_.parameters[id];
    Weight weight =
        view_weight(model_.parameters[id], own.travels ? shards_.weights(id) : buffers[own.weights],
                    precision_, buffers.device(),
                    layout_.is_in_place(id) ? WeightLayout::kAsInFile : WeightLayout::kAsUsed);
    if (with_sinks && id >= layout_.frozen_count) weight.gradient = &sink_of(id, buffers);
    weights.set(id, std::move(weight));
  }
  Dropout dropout = options_.dropout;
  dropout.first_token = first_token;
  for (const Adapter& adapter : model_.adapters) {
    adapter.apply(visit.parameters, weights, {}, dropout);
  }
  return weights;
}

// A sink that is an entry may have moved since the last task.
GradientSink& PassRunner::sink_of(ParameterId id, const Buffers& buffers) {
  GradientSink& sink = sinks_[id];
  const Shape& shape = model_.parameters[id].shape;
  if (layout_.parameters[id].sink && group_.is_alone()) {
    sink.sum = buffers.view(layout_.parameters[id].sink, shape, DType::kF32);
  } else if (!sink.sum.defined()) {
    sink.sum = sums_.new_empty(shape, at::kFloat);
  }
  return sink;
}

Tensor PassRunner::rows_of(std::optional<EntryId> id, const Buffers& buffers, DType dtype) const {
  if (!id || buffers[id].empty()) return {};
  return buffers.view(id, {-1, layout_.token_bytes(*id) / size_of(dtype)}, dtype);
}

}  // namespace headrace
