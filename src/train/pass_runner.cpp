#include "train/pass_runner.h"

#include <ATen/ops/empty.h>

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "ops/optimizer.h"

namespace headrace {

PassRunner::PassRunner(const Model& model, const Layout& layout, const Batch& batch,
                       c10::Device device, PassOptions options)
    : model_(model),
      layout_(layout),
      precision_(layout.shape.format.precision),
      micro_batches_(
          pack_micro_batches(batch, layout.shape.micro_batch_tokens(), model.rope, device)),
      options_(std::move(options)) {
  for (const MicroBatch& part : micro_batches_) loss_.labels += part.targets.rows.numel();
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

std::vector<int64_t> PassRunner::micro_batch_tokens() const {
  std::vector<int64_t> sizes(micro_batches_.size());
  std::ranges::transform(micro_batches_, sizes.begin(), &MicroBatch::tokens);
  return sizes;
}

void PassRunner::fetch_results() {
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
  if (!task.is_visit()) {
    finish_gradient(task.subject, buffers);
  } else if (layout_.is_head(layout_.visits[task.subject].stage)) {
    run_head(task, buffers);
  } else {
    run_block(task, buffers);
  }
}

// A row-wise block takes a long micro-batch in chunks, so its temporaries do not grow with it.
void PassRunner::run_block(const Task& task, const Buffers& buffers) {
  const Layout::Visit& visit = layout_.visits[task.subject];
  const Layout::StageEntries& own = layout_.stages[visit.stage];
  const Block& block = *model_.blocks[visit.stage];
  const Context& context = micro_batches_[task.part].context;
  const bool forward = task.kind != Task::Kind::kBackward;
  const std::vector<SavedTensor> saved = block.saved();
  const int64_t tokens = context.ids().size();
  const int64_t chunks = block.is_row_wise() ? ceil_div(tokens, layout_.shape.chunk_tokens) : 1;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const auto part = [&](const Tensor& all) {
      return all.defined() ? all.slice(0, tokens * chunk / chunks, tokens * (chunk + 1) / chunks)
                           : all;
    };
    const Weights weights = weights_of(
        visit, buffers, !forward, micro_batches_[task.part].first_token + tokens * chunk / chunks);
    // An inner activation that the task has no entry for is a temporary.
    Activations activations{.input = part(rows_of(own.input, buffers, precision_))};
    for (size_t i = 0; i < saved.size(); ++i) {
      const DType dtype = saved[i].dtype(precision_);
      const Tensor stored = rows_of(own.saved[i], buffers, dtype);
      activations.saved.push_back(
          stored.defined() ? part(stored) : new_rows(activations.input, saved[i].width, dtype));
    }
    if (forward) {
      const Tensor output = rows_of(layout_.stages[visit.stage + 1].input, buffers, precision_);
      block.forward(weights, context, activations, part(output));
      continue;
    }
    if (layout_.is_recomputed(visit.stage)) block.forward(weights, context, activations, {});
    block.backward(weights, context, activations,
                   part(rows_of(layout_.d_hidden, buffers, precision_)));
  }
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
      scales_ = preference_scales(example_sums(sums_).sub(references_), *options_.beta);
    }
    targets.scales = scales_.index_select(0, part.owners);
  }
  pass.d_hidden = rows_of(layout_.d_hidden, buffers, precision_);
  pass.totals = rows_of(layout_.head_totals, buffers, DType::kF32);
  pass.d_normed = rows_of(layout_.head_gradient, buffers, DType::kF32);
  sums_[0].add_(model_.head->run(weights, input, targets, pass));
  if (options_.beta && pass.score && weights.has(model_.head->table().back().id)) {
    example_sums(sums_).index_add_(0, part.owners,
                                   losses_of(pass.totals.narrow(0, 0, part.owners.numel())), -1);
  }
}

void PassRunner::finish_gradient(ParameterId id, const Buffers& buffers) {
  const Tensor gradient = buffers.view(layout_.parameters[id].gradient, {-1}, precision_);
  sums_[1 + id].copy_(
      round_gradient(sink_of(id, buffers, gradient).for_adding().flatten(), gradient));
  sinks_.erase(id);
}

Weights PassRunner::weights_of(const Layout::Visit& visit, const Buffers& buffers, bool with_sinks,
                               int64_t first_token) {
  Weights weights;
  for (const ParameterId id : visit.parameters) {
    Weight weight = view_weight(model_.parameters[id], buffers[layout_.parameters[id].weights],
                                precision_, buffers.device());
    if (with_sinks && id >= layout_.frozen_count) {
      weight.gradient = &sink_of(id, buffers, weight.value);
    }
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
GradientSink& PassRunner::sink_of(ParameterId id, const Buffers& buffers, const Tensor& like) {
  GradientSink& sink = sinks_[id];
  const Shape& shape = model_.parameters[id].shape;
  if (layout_.parameters[id].sink) {
    sink.sum = buffers.view(layout_.parameters[id].sink, shape, DType::kF32);
  } else if (!sink.sum.defined()) {
    sink.sum = like.new_empty(shape, at::kFloat);
  }
  return sink;
}

Tensor PassRunner::rows_of(std::optional<EntryId> id, const Buffers& buffers, DType dtype) const {
  if (!id || buffers[id].empty()) return {};
  return buffers.view(id, {-1, layout_.token_bytes(*id) / size_of(dtype)}, dtype);
}

}  // namespace headrace
