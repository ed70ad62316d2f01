#include "tasks/graph/node_trainer.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <cmath>

#include "base/random.h"
#include "base/system.h"
#include "base/trace.h"
#include "ops/nn/cross_entropy.h"
#include "table/row_adam.h"
#include "tasks/graph/data/pipeline.h"
#include "tasks/graph/data/saved_rows.h"

namespace headrace::graph {
namespace {

// Also fills `totals`, from which the gradient follows.
NodeScore score_logits(const Tensor& logits, const Tensor& labels, Tensor& totals) {
  totals = logits.new_empty({labels.numel(), kSoftmaxTotals});
  add_to_softmax_totals({logits}, labels, totals);
  return {labels.numel(), logits.argmax(1).eq(labels).sum().item<int64_t>(),
          losses_of(totals).sum().item<double>()};
}

// The seconds since `start_seconds`, which then becomes now.
double end_phase(const char* name, double& start_seconds) {
  trace_span(Track::kCompute, name, start_seconds);
  const double before = std::exchange(start_seconds, now_seconds());
  return start_seconds - before;
}

}  // namespace

NodeScore& NodeScore::operator+=(const NodeScore& other) {
  return *this = {nodes + other.nodes, right + other.right, loss_sum + other.loss_sum};
}

Json NodeScore::to_json(const std::string& prefix) const {
  if (nodes == 0) return Json::object();
  return {{prefix + "loss", loss()},
          {prefix + "accuracy", static_cast<double>(right) / static_cast<double>(nodes)}};
}

NodeTrainer::NodeTrainer(const GraphOptions& options, Network& network, Table& inputs,
                         Table* moments)
    : options_(options), network_(network), inputs_(inputs), moments_(moments) {}

int64_t NodeTrainer::disk_read_bytes() const {
  return inputs_.counters().read_bytes +
         (moments_ != nullptr ? moments_->counters().read_bytes.load() : 0);
}

int64_t NodeTrainer::disk_written_bytes() const {
  return inputs_.counters().written_bytes +
         (moments_ != nullptr ? moments_->counters().written_bytes.load() : 0);
}

void NodeTrainer::initialise(c10::Device device) {
  network_.initialise(device, options_.hyperparameters.seed);
  if (moments_ == nullptr) return;
  const int64_t width = options_.hidden;
  const uint64_t seed = random_bits(options_.hyperparameters.seed, 3);
  // Small, so that a node which training never reaches says little.
  const double spread = 1 / std::sqrt(static_cast<double>(width));
  const int64_t part = ceil_div(kMiB, width + 16);
  for (int64_t first = 0; first < inputs_.size(); first += part) {
    const int64_t count = std::min(part, inputs_.size() - first);
    const Tensor rows = at::empty({count, width}, at::kFloat);
    fill_uniform(rows, 0, spread, seed, first * width);
    const Tensor nodes = at::arange(first, first + count, at::kLong);
    inputs_.write(nodes, rows);
    if (has_trained_) moments_->write(nodes, moments_->gather(nodes, c10::kCPU).zero_());
  }
}

NodeStep NodeTrainer::train(const Batch& batch, const Tensor& rows, int64_t step, AdamWStep update,
                            double l2) {
  has_trained_ = true;
  const Hyperparameters& hyperparameters = options_.hyperparameters;
  double clock = now_seconds();
  const uint64_t noise = random_bits(random_bits(hyperparameters.seed, 4), step);
  const Tensor logits = network_.forward(as_inputs(rows), batch.hops, options_.dropout, noise);
  Tensor totals;
  NodeStep result{score_logits(logits, batch.labels, totals)};
  result.forward_seconds = end_phase("forward", clock);

  const Tensor d_rows = network_.backward(softmax_gradient(
      {logits}, batch.labels, totals, at::kFloat, 1 / static_cast<float>(result.score.nodes)));
  const auto squares = [](const Tensor& all) { return round_gradient(all, all).item<double>(); };
  result.gradient_norm =
      std::sqrt(squares(network_.gradients()) + (d_rows.defined() ? squares(d_rows.view(-1)) : 0));
  result.backward_seconds = end_phase("backward", clock);
  result.skipped = !std::isfinite(result.gradient_norm) || !std::isfinite(result.score.loss_sum);
  if (result.skipped) return result;

  update.weight_decay = hyperparameters.weight_decay;
  update.gradient_scale = hyperparameters.clipping(result.gradient_norm);
  network_.update(update, l2);
  if (moments_ != nullptr) update_rows(inputs_, *moments_, batch.nodes, d_rows, update);
  result.update_seconds = end_phase("update", clock);
  return result;
}

NodeScore NodeTrainer::score(Batches& batches,
                             const std::function<void(double)>& on_progress) const {
  const int64_t count = batches.per_epoch();
  Pipeline<Batch> pipeline(0, count, std::bind_front(&Batches::make, &batches), inputs_);
  NodeScore total;
  for (int64_t done = 0; done < count; ++done) {
    on_progress(static_cast<double>(done) / static_cast<double>(count));
    const auto [batch, rows] = pipeline.next(network_.state().device());
    Tensor x = network_.encode(as_inputs(rows));
    for (int64_t index = 0; index < std::ssize(batch->hops); ++index) {
      x = network_.apply_layer(index, x, batch->hops[index]);
    }
    Tensor totals;
    total += score_logits(network_.classify(x), batch->labels, totals);
  }
  return total;
}

Json NodeTrainer::save(const std::filesystem::path& folder) const {
  RowSaver saver(create_tensors(folder, File::Caching::kBuffered));
  for (int64_t row = 0; row < network_.state().size(0); ++row) {
    saver.add("network", network_.state().narrow(0, row, 1).cpu());
  }
  if (moments_ != nullptr) {
    inputs_.scan([&](const Tensor& rows) { saver.add("embeddings", rows); });
    moments_->scan([&](const Tensor& rows) { saver.add("moments", rows); });
  }
  return saver.parts();
}

void NodeTrainer::restore(const Checkpoint& checkpoint) {
  const auto put = [this](const std::string& name, int64_t first, const Tensor& rows) {
    if (name == "network") {
      network_.state().narrow(0, first, rows.size(0)).copy_(rows);
      return;
    }
    Table* table = name == "moments" ? moments_ : &inputs_;
    table->write(at::arange(first, first + rows.size(0), at::kLong), rows);
  };
  read_saved_rows(*checkpoint.tensors(), checkpoint.manifest().at("parts"), put);
}

}  // namespace headrace::graph
