#include "train/training_run.h"

#include <c10/util/ScopeExit.h>

#include "base/checksum.h"
#include "ops/kernel_choice.h"

#include "runtime/compute_scope.h"
#include "train/objectives/references.h"
#include "train/recipe.h"

namespace headrace {
namespace {

int64_t batch_tokens_of(const Json& recipe) { return recipe.at("options").at("batch-tokens"); }

int64_t bytes_of_checkpoints(const std::filesystem::path& checkpoints) {
  int64_t bytes = 0;
  for (const std::filesystem::path& folder : list_checkpoints(checkpoints)) {
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
      const uintmax_t size = entry.file_size(error);
      bytes += error ? 0 : static_cast<int64_t>(size);
    }
  }
  return bytes;
}

}  // namespace

// It holds all that lasts for the run alone.
class TrainingRun::Loader final : public TaskLoader {
 public:
  Loader(TrainingRun& run, SideFiles side_files, Json inputs, Reporter& reporter)
      : options_(run.options_),
        device_(*run.device_),
        model_(run.model_),
        folder_(run.folder_),
        train_data_(run.train_data()),
        eval_data_(run.eval_data()),
        side_files_(std::move(side_files)),
        inputs_(std::move(inputs)),
        reporter_(reporter) {}

  void check_finished(const Json& before) override;
  void load(const Checkpoint* checkpoint) override;
  std::unique_ptr<Task> make_task() override;

 private:
  const Group& group() const { return options_.team.all; }
  void start_trainer(const Checkpoint* checkpoint);
  void check_ranks_agree() const;
  void plan(const Checkpoint* checkpoint);
  Json recipe_for(int64_t batch_tokens) const;
  void read_weights();

  const TrainingOptions& options_;
  Device& device_;
  Model& model_;
  const RunFolder& folder_;
  Dataset& train_data_;
  Dataset& eval_data_;
  SideFiles side_files_;
  Json inputs_;
  Reporter& reporter_;

  Json recipe_;
  std::optional<AtomicFolder> unused_copy_;
  SliceChecksums source_checksums_;
  Forecast forecast_;
  std::optional<KernelScope> kernels_;
  std::optional<Budget> ram_;
  std::optional<Budget> vram_;
  std::optional<Trainer> trainer_;
};

TrainingRun::TrainingRun(TrainingOptions options)
    : RunInputs(std::move(options),
                [](const TrainingOptions& own, bool encoders) {
                  return open_model(own.model, own.weights, encoders);
                }),
      folder_(options_.out, options_.disk, options_.model, RunKind::kLanguage, options_.team.all) {
  open_data(folder_.scratch());
}

std::string TrainingRun::run(const SideFiles& side_files, const EventHandler& on_event,
                             Json inputs) {
  HEADRACE_CHECK(!std::exchange(has_started_, true), "TrainingRun: a run can be started only once");
  settle_model();
  const int64_t longest = std::max(train_data().longest_text(), eval_data().longest_text());
  if (train_data().shape().examples == 0) refuse("there is no example to train on");
  for (const Dataset* data : {&train_data(), &eval_data()}) {
    if (data->shape().examples % data->group_size() != 0) {
      refuse("the last group of examples is not whole");
    }
  }
  if (options_.rounds && eval_data().shape().examples == 0) {
    refuse("--keep-if-better needs --eval-data");
  }
  if (longest > model_.max_positions) {
    refuse("an example has {} tokens, but the model takes {}", longest, model_.max_positions);
  }
  const ComputeScope compute(options_.threads);
  Reporter reporter(on_event);
  Loader loader(*this, side_files, std::move(inputs), reporter);
  return to_text(run_task(loader, options_, folder_, reporter));
}

void TrainingRun::Loader::check_finished(const Json& before) {
  recipe_ = recipe_for(options_.batch_tokens.value_or(batch_tokens_of(before)));
  refuse_changes(recipe_changes(before, recipe_), folder_, nullptr);
  read_weights();
  refuse_changes(recipe_changes(before, recipe_), folder_, nullptr);
}

void TrainingRun::Loader::load(const Checkpoint* checkpoint) {
  trainer_.reset();
  const auto check = [&] {
    if (checkpoint == nullptr) return;
    refuse_changes(recipe_changes(checkpoint->manifest().at("recipe"), recipe_), folder_,
                   checkpoint);
  };
  if (checkpoint != nullptr) {
    const int64_t recorded = batch_tokens_of(checkpoint->manifest().at("recipe"));
    recipe_ = recipe_for(options_.batch_tokens.value_or(recorded));
    check();
  }
  plan(checkpoint);
  read_weights();
  check();
  check_ranks_agree();
  start_trainer(checkpoint);
}

void TrainingRun::Loader::start_trainer(const Checkpoint* checkpoint) {
  const Origin source{.source_checksums = source_checksums_};
  Origin origin = source;
  if (checkpoint != nullptr) {
    origin.records = records_of(*checkpoint, model_);
    origin.updates = checkpoint->manifest().at("progress").at("updates");
    if (group().is_leader() && checkpoint->manifest().contains("unused")) {
      model_.unused = unused_tensors(*checkpoint);
    }
  }
  const int64_t batch_tokens = forecast_.scenario.job.batch_tokens;
  std::optional<References> references;
  if (options_.needs().references) {
    group().leader_first("references", [&] {
      references.emplace(folder_, starting_model_key(recipe_), train_data_, eval_data_,
                         BatchCursor(train_data_, batch_tokens, options_), recipe_.at("steps"),
                         batch_tokens);
    });
  }
  const bool scores = references && references->are_missing();
  reporter_.begin("load");
  const Budgets& limits = forecast_.scenario.budgets;
  const Resources resources{device_,
                            ram_.emplace("RAM", limits.ram_bytes, limits.baseline_bytes),
                            vram_.emplace("VRAM", limits.vram_bytes, device_.reserved_bytes()),
                            folder_.scratch(),
                            [this](double fraction) {
                              reporter_.progress(fraction);
                              return reporter_.is_stopping();
                            },
                            options_.make_disk,
                            options_.team};
  trainer_.emplace(model_, forecast_.scenario.plan, resources, options_.hyperparameters,
                   options_.objective, scores ? source : origin, options_.load_media);
  if (!scores) return;
  references->compute(*trainer_, reporter_);
  if (checkpoint != nullptr) trainer_->restore(origin);
}

std::unique_ptr<Task> TrainingRun::Loader::make_task() {
  // With this copy, checkpoints and the export need nothing of the source, whatever becomes of it.
  if (group().is_leader() && model_.adapters.empty() && !model_.unused.empty() &&
      !model_.exports_frozen_model()) {
    const std::filesystem::path& copy = unused_copy_.emplace(folder_.unused()).path();
    SafetensorsWriter(copy, {}, SafetensorsWriter::kShardBytes, "model", model_.unused).finish();
    model_.unused = read_safetensors_folder(copy);
  }
  for (const Adapter& adapter : model_.adapters) side_files_[kAdapterConfigName] = adapter.config;
  return std::make_unique<LanguageTask>(
      LanguageTask::Parts{options_, model_, forecast_, recipe_, folder_, train_data_, eval_data_,
                          side_files_, trainer_.value(), reporter_});
}

void TrainingRun::Loader::check_ranks_agree() const {
  Json own = recipe_;
  own["options"].update({{"eval-data", to_hex(eval_data_.fingerprint())},
                         {"eval-every", options_.eval_every.value_or(0)},
                         {"save-every", options_.save_every.value_or(-1)},
                         {"expert-parallel", options_.ranks.splits_experts}});
  const std::vector<std::string> changes = recipe_changes(group().leaders("recipe", own), own);
  if (changes.empty()) return;
  refuse(
      "this is not the run that rank 0 has:\n  {}\n  Give every rank the same command and files.",
      changes.front());
}

void TrainingRun::Loader::plan(const Checkpoint* checkpoint) {
  PlanRequest request{.options = options_,
                      .model = model_,
                      .device = device_,
                      .scratch_folder = folder_.scratch(),
                      .data = &train_data_,
                      .held_out = eval_data_.shape(),
                      .stored_bytes = bytes_of_checkpoints(folder_.checkpoints()),
                      .before_probe = [&] { reporter_.begin("probe"); }};
  std::vector<std::string> notes = default_kernels().warnings;
  if (checkpoint != nullptr) {
    const Json& arithmetic = checkpoint->manifest().at("arithmetic");
    request.batch_tokens = batch_tokens_of(recipe_);
    request.micro_batch_tokens = arithmetic.at("micro_batch_tokens");
    request.steps_done = checkpoint->step();
    const std::string recorded = arithmetic.at("kernels");
    kernels_.emplace(kernels_named(recorded));
    if (recorded != name_of(kernels_in_use())) {
      notes.push_back(fmt::format(
          "the checkpoint's {} kernels are not used, so sums round differently", recorded));
    }
    if (const int32_t before = arithmetic.value("ranks", 1); before != group().size()) {
      notes.push_back(fmt::format("the number of ranks was {} and is {}, so sums round differently",
                                  before, group().size()));
    }
    if (const std::string before = arithmetic.value("device", "cpu"); before != device_.name()) {
      notes.push_back(
          fmt::format("the checkpoint is from {}, so sums may round differently", before));
    }
  }
  const bool is_first = forecast_.json.is_null();
  forecast_ = make_forecast(request);
  if (checkpoint == nullptr) {
    recipe_ = recipe_for(forecast_.scenario.job.batch_tokens);
  }
  if (!is_first) return;
  reporter_.send("plan", {{"plan", forecast_.json},
                          {"device", device_.name()},
                          {"device_model", device_.model()},
                          {"kernels", name_of(kernels_in_use())},
                          {"threads", thread_count()},
                          {"scratch", folder_.scratch().string()}});
  for (const std::string& note : notes) reporter_.note(note);
}

Json TrainingRun::Loader::recipe_for(int64_t batch_tokens) const {
  Json recipe = make_recipe(options_, model_, train_data_, eval_data_, batch_tokens);
  recipe["inputs"] = inputs_;
  return recipe;
}

void TrainingRun::Loader::read_weights() {
  if (source_checksums_.empty()) {
    reporter_.begin("check");
    source_checksums_ =
        checksum_weights(model_, std::bind_front(&Reporter::progress_or_stop, &reporter_));
  }
  add_weights(recipe_, model_, source_checksums_);
}

}  // namespace headrace
