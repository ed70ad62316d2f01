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
                       const Batch& batch, c10::Device device, const PassOptions& options)
    : model_(model),
      layout_(layout),
      group_(team.all),
      precision_(layout.shape.format.precision),
      shards_(model, layout, group_),
      micro_batches_(pack_micro_batches(batch, layout.shape, model.ropes, device, team.sequence)),
      options_(options) {
  for (const Example& example : batch) {
    scores_.labels += std::ranges::count_if(example.labels | std::views::drop(1),
                                            [](int32_t label) { return label != kIgnoredLabel; });
  }
  scores_.mismatched_gain = options_.mismatched_gain;
  const Objective::Needs needs = options_.objective.needs();
  const int64_t scored = needs.references ? std::ssize(batch) : 0;
  HEADRACE_CHECK(scored % needs.group_size == 0 && (scored == 0 || !layout.shape.whole_head),
                 "this objective needs whole groups, and a plan whose head is swept twice");
  sums_ = micro_batches_.at(0).owners.new_zeros({1 + std::ssize(model.parameters) + scored},
                                                at::kDouble);
  const auto of_each = [&](double Example::* number) {
    const Tensor values = at::empty({std::ssize(batch)}, at::kDouble);
    std::ranges::transform(batch, values.data_ptr<double>(), number);
    return values.to(device);
  };
  if (needs.references) references_ = of_each(&Example::reference);
  if (needs.marks) scores_.marks = of_each(&Example::mark);
}

void PassRunner::fetch_results() {
  // Coefficients were made of the examples' sums over all ranks.
  group_.all_reduce(coefficients_ ? sums_.slice(0, 0, 1 + std::ssize(model_.parameters)) : sums_);
  sums_ = sums_.cpu();
  const std::span sums(sums_.data_ptr<double>(), sums_.numel());
  scores_.cross_entropy = sums[0];
  const auto squares = sums.subspan(1, model_.parameters.size());
  gradient_norm_ = std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
  log_probabilities_.assign(squares.end(), sums.end());
  if (references_.defined()) scores_.gains = example_sums().sub(references_.cpu());
  if (scores_.marks.defined()) scores_.marks = scores_.marks.cpu();
}

const Coefficients& PassRunner::coefficients() {
  if (coefficients_) return *coefficients_;
  if (references_.defined()) {
    group_.all_reduce(example_sums());
    scores_.gains = example_sums().sub(references_);
  }
  return coefficients_.emplace(options_.objective.coefficients(scores_));
}

void PassRunner::perform(const Action& action, const Buffers& buffers) {
  if (!action.is_of_visit()) {
    group_.is_alone() ? finish_gradient(action.subject, buffers) : finish_shard(action, buffers);
    return;
  }
  const Layout::Visit& visit = layout_.visits[action.subject];
  if (action.is_visit() && action.part == 0 && visit.gathered_bytes > 0) shards_.enter();
  if (action.kind == Action::Kind::kGather) {
    shards_.start_gather(visit, buffers);
  } else if (action.kind == Action::Kind::kReduce) {
    start_reduce(visit, buffers);
  } else if (layout_.is_head(visit.stage)) {
    run_head(action, buffers);
  } else {
    visit.call ? run_experts(action, buffers) : run_block(action, buffers);
  }
}

// A row-wise block takes a long micro-batch in chunks, so its temporaries do not grow with it.
template <class Use>
void PassRunner::for_each_chunk(const Action& action, const Buffers& buffers, int64_t tokens,
                                const Use& use) {
  const Layout::Visit& visit = layout_.visits[action.subject];
  const bool is_row_wise = model_.blocks[visit.stage]->is_row_wise();
  const int64_t chunks = is_row_wise ? ceil_div(tokens, layout_.shape.chunk_tokens) : 1;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const int64_t first = tokens * chunk / chunks;
    use(weights_of(visit, buffers, action.kind == Action::Kind::kBackward,
                   micro_batches_[action.part].first_token + first),
        [&](const Tensor& all) {
          return all.defined() ? all.slice(0, first, tokens * (chunk + 1) / chunks) : all;
        });
  }
}

void PassRunner::run_block(const Action& action, const Buffers& buffers) {
  const int32_t stage = layout_.visits[action.subject].stage;
  const Layout::StageEntries& own = layout_.stages[stage];
  const Block& block = *model_.blocks[stage];
  const Context& context = *micro_batches_[action.part].context;
  const bool forward = action.kind != Action::Kind::kBackward;
  const std::vector<SavedTensor> saved = block.saved();
  for_each_chunk(
      action, buffers, context.ids().size(), [&](const Weights& weights, const auto& part) {
        Activations activations{.input = part(rows_of(own.input, buffers, precision_))};
        const Tensor result = part(rows_of(
            forward ? layout_.stages[stage + 1].input : layout_.d_hidden, buffers, precision_));
        // An inner activation that the action has no entry for is a temporary.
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

void PassRunner::run_experts(const Action& action, const Buffers& buffers) {
  const Layout::Visit& visit = layout_.visits[action.subject];
  const Layout::StageEntries& own = layout_.stages[visit.stage];
  const ExpertCall call = visit.call.value_or(ExpertCall());
  const MicroBatch& micro_batch = micro_batches_[action.part];
  const bool forward = action.kind != Action::Kind::kBackward;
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
  for_each_chunk(action, buffers, tokens, [&](const Weights& weights, const auto& part) {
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

void PassRunner::run_head(const Action& action, const Buffers& buffers) {
  const Layout::Visit& visit = layout_.visits[action.subject];
  HeadPass pass = head_pass(layout_, action, options_.backward);
  const MicroBatch& part = micro_batches_[action.part];
  const Weights weights = weights_of(visit, buffers, pass.backward, 0);
  const Tensor input = rows_of(layout_.stages[visit.stage].input, buffers, precision_);
  Targets targets = part.targets;
  if (pass.backward) {
    const auto& [of_all, of_examples] = coefficients();
    pass.scale = of_all;
    if (of_examples.defined()) targets.scales = of_examples.index_select(0, part.owners);
  }
  pass.d_hidden = rows_of(layout_.d_hidden, buffers, precision_);
  pass.totals = rows_of(layout_.head_totals, buffers, DType::kF32);
  pass.d_normed = rows_of(layout_.head_gradient, buffers, DType::kF32);
  sums_[0].add_(model_.head->run(weights, input, targets, pass));
  if (references_.defined() && pass.score && part.owners.numel() > 0 &&
      weights.has(model_.head->table().back().id)) {
    example_sums().index_add_(0, part.owners,
                              losses_of(pass.totals.narrow(0, 0, part.owners.numel())), -1);
  }
}

void PassRunner::start_reduce(const Layout::Visit& visit, const Buffers& buffers) {
  for (const ParameterId id : visit.reduced) {
    shards_.start_reduce(id, sink_of(id, buffers).for_adding().flatten());
    sinks_.erase(id);
  }
}

void PassRunner::finish_shard(const Action& action, const Buffers& buffers) {
  const ParameterId id = action.subject;
  const Layout::ParameterEntries& own = layout_.parameters[id];
  const Tensor sum = shards_.finish_reduce(id);
  if (own.values == 0) return;
  const Tensor held = own.sink ? buffers.view(own.sink, {-1}, DType::kF32) : Tensor();
  if (own.sink && !holding_.insert(id).second) sum.add_(held);
  if (action.kind == Action::Kind::kHoldGradient) {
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

// A sink that is an entry may have moved since the last action.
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
