#include "tasks/graph/graph_run.h"

#include <fmt/ranges.h>

#include "base/checksum.h"
#include "base/random.h"
#include "ops/open_device.h"
#include "plan/hardware/profile.h"
#include "run/recipe.h"
#include "runtime/compute_scope.h"
#include "table/row_adam.h"

namespace headrace::graph {
namespace {

// Unless told otherwise, a run takes the more of these.
constexpr int64_t kUsualSteps = 200;
constexpr int64_t kUsualEpochs = 5;

int64_t count_graph_steps(const GraphOptions& options, int64_t per_epoch) {
  const int64_t usual = std::max(kUsualSteps, kUsualEpochs * per_epoch);
  if (!options.epochs) return options.steps.value_or(usual);
  const auto by_epochs = std::llround(std::ceil(*options.epochs * static_cast<double>(per_epoch)));
  return std::min<int64_t>(by_epochs, options.steps.value_or(INT64_MAX));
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
    reporter.progress_or_stop(static_cast<double>(done) / static_cast<double>(features.size()));
  });
  return sum;
}

}  // namespace

GraphRun::GraphRun(GraphOptions options)
    : options_(std::move(options)),
      device_(open_device(options_.device)),
      folder_(options_.out, options_.disk, options_.model, RunKind::kGraph),
      data_(folder_.scratch(), options_.features, options_.ram_bytes) {}

std::string GraphRun::run(const EventHandler& on_event) {
  HEADRACE_CHECK(!reporter_, "GraphRun: a run can be started only once");
  const ComputeScope compute(options_.threads);
  return to_text(run_task(*this, options_, folder_, reporter_.emplace(on_event)));
}

void GraphRun::prepare() {
  store_graph(reporter_.value());
  plan(reporter_.value());
  open_tables();
  checksum_graph(reporter_.value());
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
                 sorting_bytes, std::bind_front(&Reporter::progress_or_stop, &reporter));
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
  usual_ = {options_.l2.value_or(1 / static_cast<double>(data_.nodes_in(Split::kTrain).size())),
            options_.learning_rate, count_graph_steps(options_, trained.per_epoch())};
  if (options_.full_graph) {
    graph().open(table_options(
        std::max(Table::least_ram_bytes(graph().pages(), graph().page_bytes()), 8 * kMiB)));
  }
  const auto sizes_of = [this](const Batches& batches) {
    if (batches.per_epoch() == 0) return std::vector<HopSize>();
    return options_.full_graph ? batches.measure_sizes() : batches.largest_sizes();
  };
  plan_ = plan_graph({options_, data_, graph(), network(), folder_, sizes_of(trained),
                      sizes_of({source(), Split::kValid}), usual_.steps},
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

void GraphRun::checksum_graph(Reporter& reporter) {
  recipe_["graph"] = {{"edges", to_hex(graph().fingerprint())},
                      {"labels or the names", to_hex(data_.checksum_of_labels())},
                      {"features", nullptr}};
  if (const std::optional<ArrayFile>& features = data_.features()) {
    reporter.begin("features");
    recipe_["graph"]["features"] =
        to_hex(checksum_features(*inputs_, features->file->name(), reporter));
  }
}

// A run that takes more than the usual steps has so many labels that it need not be.
bool GraphRun::is_tuned() const {
  return !options_.steps && !options_.epochs && usual_.steps == kUsualSteps &&
         !data_.nodes_in(Split::kValid).empty();
}

void GraphRun::make_recipe(const Tuning& tuning, bool was_tuned) {
  recipe_.update({{"steps", tuning.steps}, {"options", schedule_recipe(options_)}});
  if (was_tuned) recipe_["schedule_steps"] = usual_.steps;
  recipe_["options"].update({{"layer", network().shape().layer.kind},
                             {"layers", options_.layers},
                             {"hidden", options_.hidden},
                             {"heads", options_.heads},
                             {"dropout", options_.dropout},
                             {"l2", tuning.l2},
                             {"lr", tuning.learning_rate},
                             {"directed", options_.directed},
                             {"full-graph", options_.full_graph}});
  if (!options_.full_graph) {
    recipe_["options"].update({{"fanout", fmt::format("{}", fmt::join(options_.fanouts, ","))},
                               {"batch-nodes", options_.batch_nodes}});
  }
}

// Goes on under an earlier recipe, with what was chosen for it. Throws InputError if it is another.
void GraphRun::take_up(const Json& before, const Checkpoint* checkpoint) {
  const bool was_tuned = before.contains("schedule_steps");
  const Json& chosen = before.at("options");
  const bool keeps_choice = was_tuned && is_tuned();
  make_recipe(keeps_choice ? Tuning{options_.l2.value_or(chosen.at("l2")),
                                    options_.has_usual_rate ? chosen.at("lr").get<double>()
                                                            : usual_.learning_rate,
                                    before.at("steps")}
                           : usual_,
              keeps_choice);
  std::vector<std::string> changes;
  add_option_changes(before, recipe_, changes);
  if (was_tuned && !keeps_choice) changes.emplace_back("Its steps were chosen on the valid split.");
  // Some options change how the edges are stored.
  const bool has_same_options = changes.empty();
  for (const auto& [part, sum] : recipe_.at("graph").items()) {
    if (part == "edges" && !has_same_options) continue;
    if (sum == before.at("graph").value(part, Json())) continue;
    changes.push_back(fmt::format("The {} have changed.", part));
  }
  refuse_changes(changes, folder_, checkpoint);
}

void GraphRun::load(const Checkpoint* checkpoint) {
  if (!trainer_) {
    device_workspace_ =
        device_->claim_workspace(plan_.device_bytes, plan_.json.at("vram_limit_bytes"));
    trainer_.emplace(options_, network(), *inputs_, moments_.get());
  }
  if (checkpoint != nullptr) {
    take_up(checkpoint->manifest().at("recipe"), checkpoint);
    network().initialise(device_->torch_device(), options_.hyperparameters.seed);
    trainer_.value().restore(*checkpoint);
    return;
  }
  if (is_tuned()) {
    const ScopedWorkspace tuning = begin_phase(plan_);
    make_recipe(tune(source(), trainer_.value(), usual_, reporter_.value()), true);
  } else {
    make_recipe(usual_, false);
  }
  trainer_.value().initialise(device_->torch_device());
}

std::unique_ptr<Task> GraphRun::make_task() {
  options_.l2 = recipe_["options"]["l2"];
  options_.learning_rate = recipe_["options"]["lr"];
  if (recipe_.contains("schedule_steps")) {
    reporter_.value().send(
        "tuned",
        {{"l2", *options_.l2}, {"lr", options_.learning_rate}, {"steps", recipe_["steps"]}});
  }
  return std::make_unique<GraphTask>(
      GraphTask::Parts{source(), plan_, folder_, *device_, network(), trainer_.value(), inputs_,
                       moments_, reporter_.value()},
      recipe_, describe_graph());
}

}  // namespace headrace::graph
