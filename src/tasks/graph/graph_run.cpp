#include "tasks/graph/graph_run.h"

#include <fmt/ranges.h>
#include <malloc.h>

#include "base/checksum.h"
#include "base/random.h"
#include "base/trace.h"
#include "io/atomic_folder.h"
#include "ops/open_device.h"
#include "ops/workspace.h"
#include "plan/compute_scope.h"
#include "plan/hardware/profile.h"
#include "table/row_adam.h"
#include "tasks/graph/prediction.h"
#include "train/recipe.h"

namespace headrace::graph {
namespace {

constexpr int64_t kGraphModelVersion = 1;
// Unless told otherwise, a run takes the more of these.
constexpr int64_t kUsualSteps = 200;
constexpr int64_t kUsualEpochs = 5;

int64_t count_graph_steps(const GraphOptions& options, int64_t per_epoch) {
  const int64_t usual = std::max(kUsualSteps, kUsualEpochs * per_epoch);
  if (!options.epochs) return options.steps.value_or(usual);
  const auto by_epochs = std::llround(std::ceil(*options.epochs * static_cast<double>(per_epoch)));
  return std::min<int64_t>(by_epochs, options.steps.value_or(INT64_MAX));
}

void report_or_stop(Reporter& reporter, double fraction) {
  reporter.progress(fraction);
  if (reporter.is_stopping()) throw Stopped();
}

// Throws InputError if a value is not finite.
uint64_t checksum_features(Table& features, const std::string& name, Reporter& reporter) {
  uint64_t sum = 0;
  int64_t done = 0;
  features.scan([&](const Tensor& rows) {
    if (rows.is_floating_point() && !std::isfinite(as_inputs(rows).sum().item<double>())) {
      const Tensor bad = as_inputs(rows).isfinite().logical_not_().any(1).nonzero();
      if (bad.numel() > 0) {
        refuse("{}: row {} holds NaN or infinity\n  Fill it in, for example with numpy.nan_to_num.",
               name, done + bad[0].item<int64_t>());
      }
    }
    const auto* row = static_cast<const std::byte*>(rows.data_ptr());
    for (int64_t left = rows.size(0); left > 0; --left, row += features.row_bytes()) {
      sum = random_bits(sum, checksum(row, features.row_bytes()));
    }
    done += rows.size(0);
    report_or_stop(reporter, static_cast<double>(done) / static_cast<double>(features.size()));
  });
  return sum;
}

std::vector<std::string> all_of(const Names& names) {
  std::vector<std::string> all(names.size());
  for (int32_t number = 0; number < names.size(); ++number) all[number] = names[number];
  return all;
}

// The host's temporaries of one phase, which go back to the system with it.
class Phase {
 public:
  explicit Phase(const GraphPlan& plan)
      : budget_("temporaries", plan.workspace_bytes + kUncountedBytes) {
    malloc_trim(0);
  }

 private:
  Budget budget_;
  Workspace workspace_{budget_};
  Workspace::Scope scope_{workspace_};
};

}  // namespace

GraphRun::GraphRun(GraphOptions options)
    : options_(std::move(options)),
      device_(open_device(options_.device)),
      folder_(options_.out, options_.disk, options_.model, RunKind::kGraph),
      data_(folder_.scratch(), options_.features, options_.ram_bytes) {}

std::string GraphRun::run(const EventHandler& on_event) {
  HEADRACE_CHECK(start_seconds_ == 0, "GraphRun: a run can be started only once");
  start_seconds_ = now_seconds();
  const ComputeScope compute(options_.threads);
  Reporter reporter(on_event);
  try {
    store_graph(reporter);
    plan(reporter);
    open_tables();
    make_recipe(reporter);
    if (const std::optional<Json>& result = folder_.result()) {
      check_recipe(result->at("recipe"), nullptr);
      return to_text(finished_summary(folder_, *result, reporter));
    }
    std::optional<TraceFile> trace;
    if (options_.trace) trace.emplace(*options_.trace);
    return to_text(train_and_predict(reporter));
  } catch (const Stopped&) {
    return to_text({{"stopped", true}});
  }
}

Budgets GraphRun::budgets_now(Remarks& remarks) const {
  return choose_budgets(options_, describe_machine(*device_, folder_.scratch()), 0, remarks);
}

TableOptions GraphRun::table_options(int64_t ram_bytes) const {
  return {.ram_bytes = ram_bytes, .disk = folder_.scratch(), .make_disk = options_.make_disk};
}

Batches::Source GraphRun::source() {
  return {options_, data_, graph(), network().layer(), device_->torch_device()};
}

void GraphRun::store_graph(Reporter& reporter) {
  const std::string kind = options_.layer.value_or(data_.relations().size() > 0 ? "rgcn" : "sage");
  LayerShape layer{kind, options_.hidden, options_.hidden, options_.heads};
  check_layer(layer);
  Remarks ignored;
  const Budgets budgets = budgets_now(ignored);
  // A budget without this much is refused by the plan, which can then name one that works.
  const int64_t sorting_bytes = std::max(
      budgets.ram_bytes - budgets.baseline_bytes - 8 * data_.nodes() - 16 * kMiB, 32 * kMiB);
  reporter.begin("sort");
  graph_.emplace(data_, GraphForm{options_.directed, uses_relations(kind)}, folder_.scratch(),
                 sorting_bytes, std::bind_front(report_or_stop, std::ref(reporter)));
  data_.forget_edges();
  layer.relations = graph().relations();
  const std::optional<ArrayFile>& features = data_.features();
  network_.emplace(NetworkShape{layer, options_.layers,
                                features ? element_count(features->shape) / data_.nodes() : 0,
                                data_.classes().size()});
  reporter.send("graph", describe_graph());
}

Json GraphRun::describe_graph() const {
  Json json = {{"nodes", data_.nodes()},
               {"edges", data_.edges()},
               {"relations", data_.relations().size()},
               {"features", network_.value().shape().features},
               {"classes", data_.classes().size()}};
  for (const Split split : {Split::kTrain, Split::kValid, Split::kTest}) {
    json[fmt::format("{}_nodes", kSplitNames.at(static_cast<size_t>(split)))] =
        data_.nodes_in(split).size();
  }
  return json;
}

void GraphRun::plan(Reporter& reporter) {
  Remarks remarks{.notes = default_kernels().warnings, .warnings = device_->warnings};
  const Budgets budgets = budgets_now(remarks);
  const Batches trained(source(), Split::kTrain);
  steps_ = count_graph_steps(options_, trained.per_epoch());
  if (options_.warmup_steps >= steps_) {
    remarks.notes.emplace_back("the run ends before its warm-up does");
  }
  if (options_.full_graph) {
    graph().open(table_options(
        std::max(Table::least_ram_bytes(graph().pages(), graph().page_bytes()), 8 * kMiB)));
  }
  const auto sizes_of = [this](const Batches& batches) {
    if (batches.per_epoch() == 0) return std::vector<HopSize>();
    return options_.full_graph ? batches.measure_sizes() : batches.largest_sizes();
  };
  plan_ = plan_graph({options_, data_, graph(), network(), folder_, sizes_of(trained),
                      sizes_of({source(), Split::kValid}), steps_},
                     describe_machine(*device_, folder_.scratch()), budgets, remarks);
  reporter.send("plan", {{"plan", plan_.json},
                         {"device", device_->name()},
                         {"device_model", device_->model()},
                         {"kernels", name_of(kernels_in_use())},
                         {"threads", thread_count()},
                         {"scratch", folder_.scratch().string()}});
}

void GraphRun::open_tables() {
  graph().open(table_options(plan_.edge_ram_bytes));
  if (const std::optional<ArrayFile>& features = data_.features()) {
    inputs_ = std::make_unique<Table>(*features, table_options(plan_.input_ram_bytes));
    return;
  }
  inputs_ = std::make_unique<Table>(Shape{data_.nodes(), options_.hidden}, at::kFloat,
                                    table_options(plan_.input_ram_bytes));
  moments_ = make_moments(*inputs_, table_options(plan_.moment_ram_bytes));
}

void GraphRun::make_recipe(Reporter& reporter) {
  options_.l2 = options_.l2.value_or(1 / static_cast<double>(data_.nodes_in(Split::kTrain).size()));
  recipe_ = {{"graph",
              {{"edges", to_hex(graph().fingerprint())},
               {"labels or the names", to_hex(data_.checksum_of_labels())},
               {"features", nullptr}}},
             {"steps", steps_},
             {"options", schedule_recipe(options_)}};
  recipe_["options"].update({{"layer", network().shape().layer.kind},
                             {"layers", options_.layers},
                             {"hidden", options_.hidden},
                             {"heads", options_.heads},
                             {"dropout", options_.dropout},
                             {"l2", *options_.l2},
                             {"directed", options_.directed},
                             {"full-graph", options_.full_graph}});
  if (!options_.full_graph) {
    recipe_["options"].update({{"fanout", fmt::format("{}", fmt::join(options_.fanouts, ","))},
                               {"batch-nodes", options_.batch_nodes}});
  }
  if (const std::optional<ArrayFile>& features = data_.features()) {
    reporter.begin("features");
    recipe_["graph"]["features"] =
        to_hex(checksum_features(*inputs_, features->file->name(), reporter));
  }
}

void GraphRun::check_recipe(const Json& before, const Checkpoint* checkpoint) const {
  std::vector<std::string> changes;
  add_option_changes(before, recipe_, changes);
  // Some options change how the edges are stored.
  const bool has_same_options = changes.empty();
  for (const auto& [part, sum] : recipe_.at("graph").items()) {
    if (part == "edges" && !has_same_options) continue;
    if (sum == before.at("graph").value(part, Json())) continue;
    changes.push_back(fmt::format("The {} have changed.", part));
  }
  refuse_changes(changes, folder_, checkpoint);
}

Json GraphRun::train_and_predict(Reporter& reporter) {
  const int64_t vram_limit = plan_.json.at("vram_limit_bytes");
  const std::shared_ptr<void> claim = device_->claim_workspace(plan_.device_bytes, vram_limit);
  network().initialise(device_->torch_device(), options_.hyperparameters.seed);
  NodeTrainer trainer(options_, network(), *inputs_, moments_.get());
  Progress progress = resume(folder_, RunKind::kGraph, reporter, [&](const Checkpoint* checkpoint) {
    if (checkpoint == nullptr) {
      trainer.initialise_embeddings();
      return;
    }
    check_recipe(checkpoint->manifest().at("recipe"), checkpoint);
    if (!options_.keep_checkpoints) {
      options_.keep_checkpoints = checkpoint->manifest().at("keep_checkpoints").get<int64_t>();
    }
    trainer.restore(*checkpoint);
  });
  replace_file(folder_.plan(), to_text(plan_.json, true) + "\n");

  const Batches::Source source = this->source();
  Json summary = describe_graph();
  int64_t saved_step = 0;
  std::optional<std::filesystem::path> passing_checkpoint;
  DiskReserve output_reserve(folder_, folder_.model());
  output_reserve.hold(plan_.output_bytes);
  try {
    {
      const Phase training(plan_);
      GraphLoop loop({source, plan_, folder_, recipe_, trainer, reporter, *device_, start_seconds_},
                     std::move(progress));
      try {
        loop.run();
      } catch (const Stopped&) {
        return {{"stopped", true}, {"saved_step", loop.save_now()}};
      }
      passing_checkpoint = loop.save_for_prediction();
      saved_step = loop.saved_step();
      summary.update(loop.summary());
    }
    const double trained_at_seconds = now_seconds();
    moments_.reset();
    const Phase predicting(plan_);
    output_reserve.release();
    AtomicFolder model(folder_.model());
    write_model(model.path());
    summary.update(
        Prediction({source, network(), plan_, folder_, reporter}).write(std::move(inputs_)));
    summary["seconds"] = summary["seconds"].get<double>() + now_seconds() - trained_at_seconds;
    summary["peak_ram_bytes"] = peak_resident_bytes();
    if (device_->peak_bytes() > 0) summary["peak_vram_bytes"] = device_->peak_bytes();
    folder_.finish(model, recipe_, summary);
  } catch (const Stopped&) {
    return {{"stopped", true}, {"saved_step", saved_step}};
  }
  if (passing_checkpoint) {
    remove_atomically(*passing_checkpoint);
    std::error_code not_empty;
    remove(folder_.checkpoints(), not_empty);
  }
  summary["model"] = folder_.model().string();
  return summary;
}

void GraphRun::write_model(const std::filesystem::path& folder) {
  const std::vector<std::pair<std::string, Tensor>> weights = network().named_weights();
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
  if (!data_.features()) inputs_->save(folder / "inputs.npy");
  const NetworkShape& shape = network().shape();
  const Json config = {{"version", kGraphModelVersion},
                       {"layer", shape.layer.kind},
                       {"layers", shape.layers},
                       {"hidden", shape.layer.out},
                       {"heads", shape.layer.heads},
                       {"features", shape.features},
                       {"directed", options_.directed},
                       {"relations", all_of(data_.relations())},
                       {"classes", all_of(data_.classes())}};
  write_side_files(folder, {{"config.json", to_text(config, true) + "\n"}});
}

}  // namespace headrace::graph
