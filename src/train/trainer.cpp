#include "train/trainer.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "base/error.h"
#include "io/safetensors_writer.h"

namespace headrace {

using Kind = Task::Kind;

Trainer::Trainer(const Model& model, const Plan& plan, const Resources& resources,
                 const Hyperparameters& hyperparameters)
    : model_(model),
      plan_(plan),
      layout_(plan.layout),
      hyperparameters_(hyperparameters),
      executor_(model, plan, resources) {
  executor_.run(parameter_schedule(layout_, Kind::kLoad), std::bind_front(&Trainer::load, this));
}

StepResult Trainer::step(const Batch& batch, double learning_rate) {
  const Totals totals = run_pass(batch, true);
  const double norm = std::sqrt(totals.gradient_squares);
  const bool finite = std::isfinite(norm) && std::isfinite(totals.loss.sum);
  if (finite) {
    const double clip = hyperparameters_.clip;
    pending_ = {.step = ++updates_,
                .learning_rate = learning_rate,
                .gradient_scale = clip > 0 ? std::min(1.0, clip / (norm + 1e-6)) : 1};
  } else {
    for (const auto& entries : layout_.parameters) executor_.pager().discard(entries.gradient);
  }
  return {totals.loss, norm, totals.tokens, !finite};
}

Loss Trainer::evaluate(const Batch& batch) { return run_pass(batch, false).loss; }

Tensor Trainer::logits(const std::vector<int32_t>& ids) {
  Tensor out = at::empty({std::ssize(ids), model_.vocabulary}, at::kFloat);
  run_pass({{ids, ids}}, false, out);
  return out;
}

Tensor Trainer::pending_gradient(ParameterId id) {
  HEADRACE_CHECK(pending_, "Trainer::pending_gradient: no update is pending");
  const std::vector<Use> uses = {
      {layout_.parameters.at(id).gradient, 0, Access::kRead, Side::kHost}};
  executor_.pager().schedule({&uses, 1});
  return view_bytes(executor_.pager().next()[0], model_.parameters[id].shape, plan_.shape.precision)
      .clone();
}

Trainer::Totals Trainer::run_pass(const Batch& batch, bool with_backward, const Tensor& logits) {
  const std::vector<MicroBatch> micro_batches = [&] {
    const Workspace::Scope scope(executor_.workspace());
    return pack_micro_batches(batch, plan_.shape.micro_batch_tokens, model_.rope);
  }();
  Totals totals;
  std::vector<int64_t> sizes;
  for (const MicroBatch& micro_batch : micro_batches) {
    totals.tokens += sizes.emplace_back(micro_batch.tokens());
    totals.loss.labels += micro_batch.targets.rows.numel();
  }
  executor_.divide_activations(sizes);

  // Dividing by the labels of the whole step makes the gradient the same for any split.
  const float scale = 1 / static_cast<float>(totals.loss.labels);
  const auto run_task = [&](const Task& task, const Buffers& buffers) {
    if (task.kind == Kind::kUpdate) {
      update(task, buffers);
    } else if (task.kind == Kind::kForward) {
      forward(task, buffers, micro_batches[task.part].context);
    } else if (task.kind == Kind::kBackward) {
      backward(task, buffers, micro_batches[task.part].context);
    } else if (task.kind == Kind::kFinishGradient) {
      totals.gradient_squares += finish_gradient(task, buffers);
    } else if (logits.defined()) {
      model_.head->logits(weights_of(task.subject, buffers, false),
                          hidden_rows(layout_.stages[task.subject].input, buffers), logits);
    } else {
      totals.loss.sum += loss(task, buffers, micro_batches[task.part].targets, scale);
    }
  };
  const Pass pass{static_cast<int32_t>(sizes.size()), with_backward, pending_.has_value()};
  executor_.run(pass_schedule(model_, layout_, pass), run_task);
  pending_.reset();
  return totals;
}

void Trainer::settle() {
  if (!pending_) return;
  executor_.run(parameter_schedule(layout_, Kind::kUpdate),
                std::bind_front(&Trainer::update, this));
  pending_.reset();
}

void Trainer::export_weights(const std::filesystem::path& folder) {
  settle();
  std::vector<SafetensorsWriter::Tensor> tensors;
  tensors.reserve(model_.parameters.size());
  for (const Parameter& parameter : model_.parameters) {
    tensors.push_back({parameter.name, parameter.shape});
  }
  const SafetensorsWriter writer(folder, tensors, plan_.shape.precision);
  executor_.run(
      parameter_schedule(layout_, Kind::kExport), [&](const Task& task, const Buffers& buffers) {
        writer.write(task.subject, buffers[layout_.parameters[task.subject].weights].data());
      });
}

// The tasks.

void Trainer::load(const Task& task, const Buffers& buffers) {
  const Parameter& parameter = model_.parameters[task.subject];
  const Layout::ParameterEntries& own = layout_.parameters[task.subject];
  const Tensor source =
      view_bytes(buffers[own.source], {-1}, parameter.source.dtype.value_or(DType::kBF16));
  if (!std::isfinite(source.abs().max().item<double>())) {
    refuse("{}: tensor \"{}\" holds NaN or infinite values", parameter.source.file->name(),
           parameter.name);
  }
  start_adamw(source, slice_of(own.weights, task, buffers),
              view_adamw_state(buffers[own.state], plan_.shape.precision));
}

void Trainer::update(const Task& task, const Buffers& buffers) {
  const Layout::ParameterEntries& own = layout_.parameters[task.subject];
  AdamWStep step = pending_.value_or(AdamWStep());
  if (model_.parameters[task.subject].shape.size() > 1) {
    step.weight_decay = hyperparameters_.weight_decay;
  }
  adamw(step, slice_of(own.gradient, task, buffers), slice_of(own.weights, task, buffers),
        view_adamw_state(buffers[own.state], plan_.shape.precision));
}

void Trainer::forward(const Task& task, const Buffers& buffers, const Context& context) {
  model_.blocks[task.subject]->forward(
      weights_of(task.subject, buffers, false), context,
      activations_of(task.subject, buffers, context),
      hidden_rows(layout_.stages[task.subject + 1].input, buffers));
}

double Trainer::loss(const Task& task, const Buffers& buffers, const Targets& targets,
                     float scale) {
  const Tensor input = hidden_rows(layout_.stages[task.subject].input, buffers);
  const Tensor d_hidden = hidden_rows(layout_.d_hidden, buffers);
  const Weights weights = weights_of(task.subject, buffers, d_hidden.defined());
  const Tensor sum =
      model_.head->loss(weights, input, targets, plan_.head_chunk_rows, d_hidden, scale);
  return sum.item<double>();
}

void Trainer::backward(const Task& task, const Buffers& buffers, const Context& context) {
  const Block& block = *model_.blocks[task.subject];
  const Weights weights = weights_of(task.subject, buffers, true);
  const Activations activations = activations_of(task.subject, buffers, context);
  if (task.subject < plan_.recomputed_stages) block.forward(weights, context, activations, {});
  block.backward(weights, context, activations, hidden_rows(layout_.d_hidden, buffers));
}

double Trainer::finish_gradient(const Task& task, const Buffers& buffers) {
  GradientSink sink = std::move(sinks_.extract(task.subject).mapped());
  const Tensor gradient =
      view_bytes(buffers[layout_.parameters[task.subject].gradient], {-1}, plan_.shape.precision);
  return round_gradient(sink.for_adding().flatten(), gradient);
}

// From leased bytes to tensors.

Weights Trainer::weights_of(int32_t stage, const Buffers& buffers, bool with_sinks) {
  Weights weights;
  for (const ParameterId id : model_.stage(stage).parameters()) {
    const Parameter& parameter = model_.parameters[id];
    Weight weight{
        view_bytes(buffers[layout_.parameters[id].weights], parameter.shape, plan_.shape.precision),
        parameter.transposed};
    if (with_sinks) {
      weight.gradient = &sinks_[id];
      if (!weight.gradient->sum.defined()) {
        weight.gradient->sum = weight.value.new_empty(parameter.shape, at::kFloat);
      }
    }
    weights.set(id, std::move(weight));
  }
  return weights;
}

// An inner activation that the task has no entry for is a temporary.
Activations Trainer::activations_of(int32_t stage, const Buffers& buffers,
                                    const Context& context) const {
  const Layout::StageEntries& own = layout_.stages[stage];
  const std::vector<SavedTensor> saved = model_.blocks[stage]->saved();
  Activations activations{.input = hidden_rows(own.input, buffers)};
  for (size_t i = 0; i < saved.size(); ++i) {
    const DType dtype = saved[i].dtype(plan_.shape.precision);
    const bool stored = !own.saved.empty() && !buffers[own.saved[i]].empty();
    activations.saved.push_back(stored
                                    ? view_bytes(buffers[own.saved[i]], {-1, saved[i].width}, dtype)
                                    : new_rows(context.ids(), saved[i].width, dtype));
  }
  return activations;
}

Tensor Trainer::hidden_rows(std::optional<EntryId> id, const Buffers& buffers) const {
  if (!id || buffers[*id].empty()) return {};
  return view_bytes(buffers[*id], {-1, model_.hidden}, plan_.shape.precision);
}

Tensor Trainer::slice_of(EntryId id, const Task& task, const Buffers& buffers) const {
  const int64_t first = task.part * Layout::kSliceValues;
  return view_bytes(buffers[id], {-1}, plan_.shape.precision)
      .slice(0, first, first + Layout::kSliceValues);
}

}  // namespace headrace
