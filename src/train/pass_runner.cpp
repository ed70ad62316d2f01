#include "train/pass_runner.h"

#include <ATen/ops/empty.h>

#include <cmath>
#include <numeric>
#include <ranges>

#include "base/error.h"
#include "ops/optim/optimizer.h"
#include "train/parallel/expert_exchange.h"

namespace headrace {

PassRunner::PassRunner(const ModelRuntime& runtime, const Layout& layout, const Batch& batch,
                       const PassOptions& options, const MediaSource& media)
    : runtime_(runtime),
      layout_(layout),
      group_(runtime.resources().team.all),
      precision_(layout.precision),
      shards_(model_, layout, group_),
      options_(options),
      media_(media) {
  const c10::Device device = runtime.device().torch_device();
  micro_batches_ = pack_micro_batches(batch, layout.shape, model_, device,
                                      runtime.resources().team.sequence, &media.load);
  for (const Example& example : batch) {
    scores_.labels += std::ranges::count_if(example.labels | std::views::drop(1),
                                            [](int32_t label) { return label != kIgnoredLabel; });
  }
  scores_.mismatched_gain = options_.mismatched_gain;
  const Objective::Needs needs = options_.objective.needs();
  const int64_t scored = needs.references ? std::ssize(batch) : 0;
  HEADRACE_CHECK(scored % needs.group_size == 0 && (scored == 0 || !layout.shape.whole_head),
                 "this objective needs whole groups, and a plan whose head is swept twice");
  sums_ = micro_batches_.at(0).owners.new_zeros({1 + std::ssize(model_.parameters) + scored},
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
  if (!action.is_of_call()) {
    group_.is_alone() ? finish_gradient(action.subject, buffers) : finish_shard(action, buffers);
    return;
  }
  const StageCall& call = layout_.calls[action.subject];
  if (action.is_call() && action.part == 0 && call.gathered_bytes > 0) shards_.enter();
  if (action.kind == Action::Kind::kGather) {
    shards_.start_gather(call, buffers);
  } else if (action.kind == Action::Kind::kReduce) {
    start_reduce(call, buffers);
  } else if (layout_.is_head(call.stage)) {
    run_head(action, buffers);
  } else if (layout_.stages[call.stage].is_fed) {
    feed(action, buffers);
  } else {
    run_block(action, buffers);
  }
}

// A row-wise block takes a long micro-batch in chunks, and an encoder's other blocks take its media
// in groups. So their temporaries do not grow with it.
std::vector<PassRunner::Stretch> PassRunner::stretches_of(const StageCall& call,
                                                          const MicroBatch& micro_batch) const {
  const RowKind from = model_.input_of(call.stage).rows;
  const RowKind to = model_.output_of(call.stage).rows;
  const Encoder* encoder = model_.encoder_of(call.stage);
  const bool is_row_wise = model_.blocks[call.stage]->is_row_wise();
  std::vector<Stretch> stretches;
  if (encoder == nullptr || is_row_wise) {
    const int64_t rows =
        call.kind == Call::Kind::kExperts ? micro_batch.pooled_tokens() : micro_batch.rows(from);
    const int64_t chunks = is_row_wise ? ceil_div(rows, layout_.shape.chunk_tokens) : 1;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const Reach reach{rows * chunk / chunks, rows * (chunk + 1) / chunks};
      stretches.push_back({micro_batch.context.get(), reach, reach});
    }
    return stretches;
  }
  Stretch last{nullptr, {0, 0}, {0, 0}};
  for (const BatchMedia::Group& group :
       micro_batch.media.groups[static_cast<size_t>(encoder->modality)]) {
    last = {(from == encoder->row_kind() ? group.of_rows : group.of_tokens).get(),
            {last.input.end, last.input.end + rows_in(group.media, from)},
            {last.output.end, last.output.end + rows_in(group.media, to)}};
    stretches.push_back(last);
  }
  return stretches;
}

void PassRunner::feed(const Action& action, const Buffers& buffers) const {
  const int32_t stage = layout_.calls[action.subject].stage;
  const Tensor output = rows_of(layout_.stages[stage].output, buffers, precision_);
  const auto modality = static_cast<size_t>(model_.encoder_of(stage)->modality);
  int64_t first = 0;
  for (const Medium& medium : micro_batches_[action.part].media.media[modality]) {
    const int64_t rows = rows_in(medium, model_.output_of(stage).rows);
    media_.features.value().get(medium.number,
                                output.narrow(0, std::exchange(first, first + rows), rows));
  }
}

void PassRunner::run_block(const Action& action, const Buffers& buffers) {
  const StageCall& call = layout_.calls[action.subject];
  const Layout::StageEntries& own = layout_.stages[call.stage];
  const Block& block = *model_.blocks[call.stage];
  const MicroBatch& micro_batch = micro_batches_[action.part];
  const bool forward = action.kind != Action::Kind::kBackward;
  const std::vector<EdgeUse>& uses = forward ? call.forward : call.backward;
  const Tensor result =
      rows_of(layout_.entry_of(call.stage, forward ? EdgeUse::kOutput : EdgeUse::kGradient),
              buffers, precision_);

  const ExpertExchange exchange(group_, micro_batch.pool_starts);
  const bool takes_pool = call.kind == Call::Kind::kExperts;
  const bool trades = layout_.shape.ranks.splits_experts && !takes_pool;
  std::vector<Tensor> whole;
  std::vector<Tensor> edges;
  for (size_t i = 0; const std::optional<EntryId> id : own.ids) {
    const Tensor& rows = whole.emplace_back(rows_of(id, buffers, own.edges[i++].dtype(precision_)));
    edges.push_back(trades && id && layout_.pooled[*id] ? exchange.own(rows) : rows);
  }
  if (trades) exchange.before(uses, own.edges, whole);

  for (const auto& [context, input, output] : stretches_of(call, micro_batch)) {
    const int64_t first = micro_batch.first_rows[model_.input_of(call.stage).rows] + input.begin;
    const Weights weights = weights_of(call, buffers, !forward, first);
    const Operands in{activations_of(action, buffers, edges, input), call, weights, *context};
    const Tensor own_result = result.defined() ? output.of(result) : result;
    if (forward || (call.kind == Call::Kind::kWhole && layout_.is_recomputed(call.stage))) {
      block.forward(in, forward ? own_result : Tensor());
    }
    if (!forward) block.backward(in, own_result);
  }
  if (trades) exchange.after(uses, own.edges, whole);
}

// An edge that a whole call has no entry for is a temporary.
Activations PassRunner::activations_of(const Action& action, const Buffers& buffers,
                                       std::vector<Tensor> edges, const Reach& reach) const {
  const StageCall& call = layout_.calls[action.subject];
  const auto part = [&](const Tensor& all) { return all.defined() ? reach.of(all) : all; };
  const Layout::StageEntries& own = layout_.stages[call.stage];
  Activations activations{part(rows_of(own.input, buffers, precision_)), std::move(edges)};
  for (size_t i = 0; Tensor& rows : activations.edges) {
    const Edge& edge = own.edges[i++];
    rows = rows.defined() || call.kind != Call::Kind::kWhole
               ? part(rows)
               : new_rows(activations.input, edge.width, edge.dtype(precision_));
  }
  for (const auto [id, writes] : own.bypasses) {
    const Layout::BypassEntries& entries = layout_.bypasses[id];
    const RowKind kind = model_.bypasses[id].rows;
    const Reach own_reach =
        kind == RowKind::kTokens ? reach : Reach{0, micro_batches_[action.part].rows(kind)};
    const auto rows = [&](std::optional<EntryId> entry) {
      const Tensor all = rows_of(entry, buffers, precision_);
      return all.defined() ? own_reach.of(all) : all;
    };
    activations.bypassed.push_back(rows(entries.value));
    const Tensor gradient = rows(entries.gradient);
    if (gradient.defined() && call.stage == entries.last_reader) gradient.zero_();
    activations.d_bypassed.push_back(gradient);
  }
  activations.d_input = part(rows_of(own.d_input, buffers, precision_));
  return activations;
}

void PassRunner::run_head(const Action& action, const Buffers& buffers) {
  const StageCall& call = layout_.calls[action.subject];
  HeadPass pass = head_pass(layout_, action, options_.backward);
  const MicroBatch& part = micro_batches_[action.part];
  const Weights weights = weights_of(call, buffers, pass.backward, 0);
  const Tensor input = rows_of(layout_.stages[call.stage].input, buffers, precision_);
  Targets targets = part.targets;
  if (pass.backward) {
    const auto& [of_all, of_examples] = coefficients();
    pass.scale = of_all;
    if (of_examples.defined()) targets.scales = of_examples.index_select(0, part.owners);
  }
  pass.d_hidden = rows_of(layout_.d_hidden, buffers, precision_);
  pass.totals = rows_of(layout_.entry_of(call.stage, Head::kTotals), buffers, DType::kF32);
  pass.d_normed =
      rows_of(layout_.entry_of(call.stage, Head::kNormedGradient), buffers, DType::kF32);
  sums_[0].add_(model_.head->run(weights, input, targets, pass));
  if (references_.defined() && pass.score && part.owners.numel() > 0 &&
      weights.has(model_.head->table().back().id)) {
    example_sums().index_add_(0, part.owners,
                              losses_of(pass.totals.narrow(0, 0, part.owners.numel())), -1);
  }
}

void PassRunner::start_reduce(const StageCall& call, const Buffers& buffers) {
  for (const ParameterId id : call.reduced) {
    shards_.start_reduce(id, sink_of(id, buffers).for_adding().flatten());
    sinks_.erase(id);
  }
}

void PassRunner::finish_shard(const Action& action, const Buffers& buffers) {
  const ParameterId id = action.subject;
  const ParameterEntries& own = layout_.parameters[id];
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

Weights PassRunner::weights_of(const StageCall& call, const Buffers& buffers, bool with_sinks,
                               int64_t first_token) {
  Weights weights;
  for (const ParameterId id : call.parameters) {
    const ParameterEntries& own = layout_.parameters[id];
    Weight weight = runtime_.view(id, own.travels ? shards_.weights(id) : buffers[own.weights],
                                  buffers.device());
    if (with_sinks && layout_.is_trained(id)) weight.gradient = &sink_of(id, buffers);
    weights.set(id, std::move(weight));
  }
  Dropout dropout = options_.dropout;
  dropout.first_token = first_token;
  for (const Adapter& adapter : model_.adapters) {
    adapter.apply(call.parameters, weights, {}, dropout);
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
  return buffers.view(id, {-1, layout_.row_bytes[*id] / size_of(dtype)}, dtype);
}

}  // namespace headrace
