#include "tasks/graph/graph_task.h"

#include "base/trace.h"
#include "formats/safetensors_writer.h"
#include "models/loading/weights_writer.h"
#include "tasks/graph/prediction.h"

namespace headrace::graph {
namespace {

constexpr int64_t kGraphModelVersion = 1;

TaskFacts facts_of(const GraphTask::Parts& parts, const Json& recipe, const Json& summary) {
  const int64_t steps = recipe.at("steps");
  TaskFacts facts{.recipe = recipe,
                  .plan = parts.plan.json,
                  .summary = summary,
                  .unit = "labelled_nodes",
                  .steps = steps,
                  .schedule_steps = recipe.value("schedule_steps", steps),
                  // Once the labels are learned, the loss is near zero.
                  .quiet_below = 1,
                  .checkpoint_bytes = parts.plan.checkpoint_bytes,
                  .export_bytes = parts.plan.output_bytes,
                  .export_frees_state = true,
                  .disk_bytes_per_second = Hardware().disk.write_bytes_per_second};
  facts.plan["updates"] = steps;
  if (!parts.source.data.nodes_in(Split::kValid).empty()) {
    const int64_t epoch = Batches(parts.source, Split::kTrain).per_epoch();
    facts.eval_every =
        parts.source.options.eval_every.value_or(std::max(epoch, facts.schedule_steps / 10));
  }
  return facts;
}

std::vector<std::string> all_of(const Names& names) {
  std::vector<std::string> all(names.size());
  for (int32_t number = 0; number < names.size(); ++number) all[number] = names[number];
  return all;
}

}  // namespace

GraphTask::GraphTask(const Parts& parts, const Json& recipe, const Json& summary)
    : Task(facts_of(parts, recipe, summary)), parts_(parts) {}

StepOutcome GraphTask::step(int64_t number, int64_t updates, int64_t /*examples*/,
                            double learning_rate) {
  auto& [phase, batches, held_out, pipeline] = *training_;
  const double start_seconds = now_seconds();
  if (!pipeline) {
    pipeline.emplace(number - 1, facts().steps, std::bind_front(&Batches::make, &batches),
                     *parts_.inputs);
  }
  const auto [batch, rows] = pipeline->next(parts_.source.device);
  seconds_["wait_seconds"] += now_seconds() - start_seconds;
  trace_span(Track::kWait, "gather", start_seconds);

  const NodeStep result = parts_.trainer.train(
      *batch, rows, number, {.step = updates + 1, .learning_rate = learning_rate},
      parts_.source.options.l2.value_or(0));
  seconds_["forward_seconds"] += result.forward_seconds;
  seconds_["backward_seconds"] += result.backward_seconds;
  seconds_["update_seconds"] += result.update_seconds;
  int64_t edges = 0;
  for (const auto& hop : batch->hops) edges += hop->size()[Domain::kEdges];
  Json metrics = result.score.to_json("");
  metrics.update(
      {{"sampled_nodes", batch->nodes.numel()},
       {"sampled_edges", edges},
       {"epoch", static_cast<double>(number) / static_cast<double>(batches.per_epoch())}});
  return {.loss = result.score.loss(),
          .gradient_norm = result.gradient_norm,
          .skipped = result.skipped,
          .items = result.score.nodes,
          .metrics = std::move(metrics)};
}

Json GraphTask::evaluate() {
  parts_.reporter.begin("eval");
  const double start_seconds = now_seconds();
  const NodeScore score = parts_.trainer.score(
      training_->held_out, std::bind_front(&Reporter::progress_or_stop, &parts_.reporter));
  seconds_["eval_seconds"] += now_seconds() - start_seconds;
  return score.to_json("eval_");
}

Json GraphTask::totals() {
  Json totals = seconds_;
  totals["disk_read_bytes"] = parts_.trainer.disk_read_bytes() + parts_.source.graph.read_bytes();
  totals["disk_written_bytes"] = parts_.trainer.disk_written_bytes();
  return totals;
}

// The next step changes the state in place, so it is written at once.
void GraphTask::begin_save(const std::filesystem::path& folder) {
  parts_.reporter.begin("save");
  const double start_seconds = now_seconds();
  saved_ = parts_.trainer.save(folder);
  save_seconds_ = now_seconds() - start_seconds;
}

std::exception_ptr GraphTask::export_model(const std::filesystem::path& folder, Json& summary) {
  training_.reset();
  parts_.moments.reset();
  const ScopedWorkspace predicting = begin_phase(parts_.plan);
  write_model(folder);
  summary.update(predict(parts_));
  return nullptr;
}

void GraphTask::write_model(const std::filesystem::path& folder) const {
  const GraphData& data = parts_.source.data;
  const std::vector<std::pair<std::string, Tensor>> weights = parts_.network.named_weights();
  std::vector<SafetensorsWriter::Tensor> tensors;
  tensors.reserve(weights.size());
  for (const auto& [name, tensor] : weights) {
    tensors.push_back({name, tensor.sizes().vec(), DType::kF32});
  }
  SafetensorsWriter writer(folder, tensors);
  for (int64_t index = 0; const auto& [name, tensor] : weights) {
    const Tensor on_host = tensor.cpu();
    writer.write(index++, 0, {static_cast<const std::byte*>(on_host.data_ptr()), on_host.nbytes()});
  }
  writer.finish();
  if (!data.features()) parts_.inputs->save(folder / "inputs.npy");
  const NetworkShape& shape = parts_.network.shape();
  const Json config = {{"version", kGraphModelVersion},
                       {"layer", shape.layer.kind},
                       {"layers", shape.layers},
                       {"hidden", shape.layer.out},
                       {"heads", shape.layer.heads},
                       {"features", shape.features},
                       {"directed", parts_.source.options.directed},
                       {"relations", all_of(data.relations())},
                       {"classes", all_of(data.classes())}};
  write_side_files(folder, {{"config.json", to_text(config, true) + "\n"}});
}

}  // namespace headrace::graph
