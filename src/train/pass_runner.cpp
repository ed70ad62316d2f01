#include "train/pass_runner.h"

#include <cmath>
#include <numeric>

#include "ops/optimizer.h"

namespace headrace {

PassRunner::PassRunner(const Model& model, const Layout& layout,
                       std::vector<MicroBatch> micro_batches, bool backward, Tensor logits)
    : model_(model),
      layout_(layout),
      precision_(layout.shape.format.precision),
      micro_batches_(std::move(micro_batches)),
      backward_(backward),
      logits_(std::move(logits)),
      sums_(micro_batches_.at(0).targets.ids.new_zeros({1 + std::ssize(model.parameters)},
                                                       at::kDouble)) {
  for (const MicroBatch& part : micro_batches_) loss_.labels += part.targets.rows.numel();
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
  gradient_norm_ = std::sqrt(std::accumulate(sums.begin() + 1, sums.end(), 0.0));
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
  const Weights weights = weights_of(visit, buffers, !forward);
  const std::vector<SavedTensor> saved = block.saved();
  const int64_t tokens = context.ids().size();
  const int64_t chunks = block.is_row_wise() ? ceil_div(tokens, layout_.shape.chunk_tokens) : 1;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const auto part = [&](const Tensor& all) {
      return all.defined() ? all.slice(0, tokens * chunk / chunks, tokens * (chunk + 1) / chunks)
                           : all;
    };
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
  HeadPass pass = head_pass(layout_, task, backward_);
  const Weights weights = weights_of(visit, buffers, pass.backward);
  const Tensor input = rows_of(layout_.stages[visit.stage].input, buffers, precision_);
  if (logits_.defined()) {
    model_.head->logits(weights, input, logits_);
    return;
  }
  // Dividing by the labels of the whole step makes the gradient the same for any split.
  pass.scale = 1 / static_cast<float>(loss_.labels);
  pass.d_hidden = rows_of(layout_.d_hidden, buffers, precision_);
  pass.totals = rows_of(layout_.head_totals, buffers, DType::kF32);
  pass.d_normed = rows_of(layout_.head_gradient, buffers, DType::kF32);
  sums_[0].add_(model_.head->run(weights, input, micro_batches_[task.part].targets, pass));
}

void PassRunner::finish_gradient(ParameterId id, const Buffers& buffers) {
  const Tensor gradient = buffers.view(layout_.parameters[id].gradient, {-1}, precision_);
  sums_[1 + id].copy_(
      round_gradient(sink_of(id, buffers, gradient).for_adding().flatten(), gradient));
  sinks_.erase(id);
}

Weights PassRunner::weights_of(const Layout::Visit& visit, const Buffers& buffers,
                               bool with_sinks) {
  Weights weights;
  for (const ParameterId id : visit.parameters) {
    const Parameter& parameter = model_.parameters[id];
    Weight weight{buffers.view(layout_.parameters[id].weights, parameter.shape, precision_),
                  parameter.transposed};
    if (with_sinks) weight.gradient = &sink_of(id, buffers, weight.value);
    weights.set(id, std::move(weight));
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
